"""The histogram-based tree grower. Start reading at `TreeGrower` in `tree_grower`.

As in LightGBM, a tree grows leaf-wise (best first). For each split the grower partitions the
parent's rows, builds the histograms of the smaller child, obtains those of the larger child by
histogram subtraction, and scans both for their best split. Gradients are quantized, so every sum
is an exact integer and the tree does not depend on the number of threads.

Data layout
-----------
A row's quantized gradient, hessian and count are packed into one 64-bit *word*. Rows are
distributed over *shards*, about one per thread, and a node owns one contiguous *row range* in each
shard. Features are grouped into *tiles*, within which two low-cardinality features may be bundled
into one byte (`binning.tiles`). One *histogram task* sums one tile over a node's row ranges in some
of the shards. If several tasks share a tile, each writes a *partial histogram*:

                 node A      node B                      tile 0           tile 1
    shard 0   [ 0 2 3 7  | 1 4 5 6    ]    ->    [ partial of B ] [ partial of B ]
    shard 1   [ 8 11     | 9 10 12 13 ]    ->    [ partial of B ] [ partial of B ]
                           a row range                  | merge          |
                                                        v                v
    one slot of the          gradient channel    [ feature 0 | 1 | 2 | 3 | 4     ]
    histogram pool:          hessian channel     [ . . . . . |   |   |   |       ]
                             count channel       [ one int64 per bin             ]

A *slot* of the pool holds the histograms of one node, in three *channels*. The histograms of a
small node stay *packed*: one word per bin, in the first channel only.

Control flow
------------
The planner runs on one thread and issues *histogram requests* for the best leaves on the
*frontier*, the priority queue of splittable leaves. All threads then run three *phases*:

1. Partition the parent's row ranges.
2. Build the smaller child's partial histograms.
3. Merge them, subtract to obtain the larger child's, and find the best splits of both.

If a leaf's best feature was scanned on coarse bins (see `screening`), one more request builds that
feature's fine-bin histogram before the leaf is split.

Modules
-------
    Python driver    tree_grower, buffers, histogram_requests (distributed training)
    Before growth    sampling, quantization, fixed_point, screening
    Serial steps     planner, frontier, state
    Parallel steps   phases, partition, histograms, split_finding
    After growth     leaf_assignment, leaf_accumulators, multi_output, node_values
"""
