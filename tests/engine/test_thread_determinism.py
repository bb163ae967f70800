"""Trees do not depend on the thread count, or on whether histograms are built remotely."""

import types
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import gbdt_fast as gf
from gbdt_fast.engine.binning.bins import EdgeTables, allocate_dense_bins, bin_matrix
from gbdt_fast.engine.grower.leaf_assignment import LeafAssigner
from gbdt_fast.engine.grower.quantization import choose_scale
from gbdt_fast.engine.grower.state import FeatureConstraints
from gbdt_fast.engine.grower.tree_grower import TreeGrower, TreeSettings
from gbdt_fast.engine.parallel import contention
from tests.tables import get_model_bytes, make_regression_data, run_python

PROJECT_ROOT = Path(__file__).parents[2]
MAX_LEAVES = 90
DATASETS = {
    "row-parallel": (270_000, 6, np.asarray),
    "feature-parallel": (5000, 70, np.asarray),
    "sparse": (70_000, 12, scipy.sparse.csr_array),
}
TREE_OPTIONS = {
    "default": {},
    "subsampled": {"subsample": 0.5, "max_features": 0.5},
    "random thresholds": {"random_thresholds": True, "min_split_gain": 2.0, "max_depth": 7},
}


def make_binned_dataset(dataset_name, n_threads):
    """Return the bins and target of one of `DATASETS`."""
    n_rows, n_features, to_matrix = DATASETS[dataset_name]
    X, y = make_regression_data(n_rows, n_features, missing=0.05)
    y += np.nan_to_num(np.sin(25 * X[:, 2]))  # Screening finds that this term needs fine bins.
    X[np.abs(X) < 0.5] = 0
    X[:, 3] = X[:, 0]  # Splits on these two features have equal gains.
    tables = EdgeTables([np.linspace(-3, 3, 254)] * n_features)
    return bin_matrix(to_matrix(X), np.arange(n_features), tables, n_threads), y


def grow_trees(dataset_name, n_threads, is_remote=False, **options):
    """Boost three trees, and return their structure and the final gradients.

    This calls the engine directly, because it does not cap `n_threads` at the core count.
    """
    n_rows, n_features, _ = DATASETS[dataset_name]
    bins, y = make_binned_dataset(dataset_name, n_threads)
    constraints = FeatureConstraints(
        np.zeros(n_features, bool), np.zeros(n_features, np.int64), np.zeros((0, n_features), bool)
    )
    arguments = np.full(n_features, 256), constraints, TreeSettings(MAX_LEAVES, **options)
    grower = TreeGrower(bins, *arguments, n_threads, n_rows if is_remote else None)
    coordinator = TreeGrower(allocate_dense_bins(n_features, 0), *arguments, 1, n_rows)
    assigner = LeafAssigner(bins, MAX_LEAVES, n_threads)
    gradients = -y
    trees = []
    for seed in range(3):
        # The last tree's hessians span too many magnitudes for packed quantization.
        hessians = np.exp(-20 * np.abs(y)) if seed == 2 else np.ones(n_rows)
        if is_remote:
            scale = choose_scale(grower.measure_gradients(gradients, hessians, seed), n_rows)
            totals = grower.quantize_gradients(scale, seed).sum(axis=0, keepdims=True)
            tree = coordinator.grow_from_histograms(
                grower.build_histograms, scale, totals, np.inf, seed
            )
        else:
            tree = grower.grow_tree(gradients, hessians, np.inf, seed)
        leaf_sums = assigner.assign_rows(tree, gradients, hessians, np.empty(0))
        assigner.add_to_raw_scores(-0.3 * leaf_sums.gradients / leaf_sums.counts, gradients)
        trees += [tree.nodes[["feature", "left", "gain"]].tolist(), tree.bin_thresholds.tolist()]
    return trees, gradients.tobytes()


@pytest.mark.parametrize("dataset_name", DATASETS)
@pytest.mark.parametrize("options_name", TREE_OPTIONS)
@pytest.mark.parametrize("split_search", ["exact", "screened"])
def test_trees_do_not_depend_on_thread_count(dataset_name, options_name, split_search):
    options = TREE_OPTIONS[options_name] | {"split_search": split_search}
    expected = grow_trees(dataset_name, 1, **options)
    for n_threads in (2, 3, 16):
        assert grow_trees(dataset_name, n_threads, **options) == expected


@pytest.mark.parametrize("dataset_name", ["row-parallel", "feature-parallel"])
@pytest.mark.parametrize("split_search", ["exact", "screened"])
def test_remote_histograms_give_identical_trees(dataset_name, split_search):
    expected = grow_trees(dataset_name, 1, split_search=split_search)
    assert grow_trees(dataset_name, 3, is_remote=True, split_search=split_search) == expected


def test_large_thread_pool_gives_identical_trees():
    code = """
        from tests.engine.test_thread_determinism import DATASETS, grow_trees

        for name in DATASETS:
            expected = grow_trees(name, 1, split_search="screened")
            print(grow_trees(name, 40, split_search="screened") == expected)
    """
    output = run_python(code, PROJECT_ROOT, NUMBA_NUM_THREADS="40")
    assert output.split() == ["True"] * len(DATASETS)


def test_growing_class_trees_concurrently_gives_an_identical_model(rng, tmp_path):
    """A high-frequency term in one feature makes a later screening check change the features."""
    X = rng.random((4000, 14))
    y = np.digitize(3 * X[:, 0] + 0.3 * np.sin(150 * X[:, 1]), [0.7, 1.2, 1.7, 2.2]).astype(str)
    models = (gf.train(X, y, n_estimators=30, subsample=0.8, n_jobs=n_jobs) for n_jobs in (1, 2, 3))
    assert len({get_model_bytes(model, tmp_path) for model in models}) == 1


@pytest.mark.parametrize(
    ("cores_of_other_threads", "expected_n_threads"), [(7.0, 8), (5.0, 8), (2.5, 3), (0.0, 1)]
)
def test_cpu_contention_temporarily_reduces_thread_count(
    cores_of_other_threads, expected_n_threads, monkeypatch
):
    clock = types.SimpleNamespace(wall_seconds=0.0, cpu_seconds=0.0)
    mock_time = types.SimpleNamespace(
        monotonic=lambda: clock.wall_seconds,
        process_time=lambda: clock.cpu_seconds,
        thread_time=lambda: 0.0,
    )
    monkeypatch.setattr(contention, "time", mock_time)
    monkeypatch.setattr(contention, "_HAS_PRECISE_CPU_CLOCK", True)
    monitor = contention.ContentionMonitor()
    clock.cpu_seconds = cores_of_other_threads * 0.04
    monitor.record_region(n_threads=8, wall_seconds=0.04, caller_cpu_seconds=0.04)
    assert monitor.limit_thread_count(8) == expected_n_threads
    clock.wall_seconds = 1.0
    assert monitor.limit_thread_count(8) == 8
