"""The bit layouts of quantized gradients, hessians and counts.

A *packed* word holds all three, so one integer addition updates a histogram bin:

    | gradient: 26 bits, signed | hessian: 25 bits | count: 13 bits |

Up to `MAX_PACKED_ROWS` such words can be added before a field overflows. Where that precision is
too low for the typical row, the *wide* format uses two words per row: one for the gradient, and one
for the hessian and the count. Integer sums are exact, so they do not depend on the order of
summation or on the number of threads.
"""

from typing import NamedTuple

from gbdt_fast.engine.jit.compiler import inline

COUNT_BITS = 13
HESSIAN_BITS = 25
GRADIENT_SHIFT = COUNT_BITS + HESSIAN_BITS

MAX_PACKED_ROWS = (1 << COUNT_BITS) - 1
"""The maximum of the count field, and so the number of words that one accumulator can sum."""
MAX_PACKED_MAGNITUDE = (1 << HESSIAN_BITS) - 1
"""The maximum magnitude of the gradient or hessian field of a packed word."""
MAX_WIDE_HESSIAN = 1 << (62 - COUNT_BITS)
"""The bound on the hessian field of a wide word."""
MAX_TOTAL_MAGNITUDE = 1 << 61
"""The bound on a sum over all rows, which leaves headroom in an int64 for rounding up."""


class BitLayout(NamedTuple):
    """The shift and masks that extract a word's fields. A mask of 0 marks an absent field."""

    gradient_shift: int
    gradient_mask: int
    hessian_mask: int
    count_mask: int


PACKED_LAYOUT = BitLayout(GRADIENT_SHIFT, -1, MAX_PACKED_MAGNITUDE, MAX_PACKED_ROWS)
WIDE_GRADIENT_LAYOUT = BitLayout(0, -1, 0, 0)
WIDE_HESSIAN_COUNT_LAYOUT = BitLayout(0, 0, -1, MAX_PACKED_ROWS)


@inline
def get_bit_layout(word_index: int, n_words: int) -> BitLayout:
    """Return the layout of one of a row's words. `n_words` is 1 if packed and 2 if wide."""
    if n_words == 1:
        return PACKED_LAYOUT
    return WIDE_GRADIENT_LAYOUT if word_index == 0 else WIDE_HESSIAN_COUNT_LAYOUT


@inline
def pack_word(gradient: int, hessian: int, count: int) -> int:
    """Combine the three fields into a packed word."""
    return (gradient << GRADIENT_SHIFT) + (hessian << COUNT_BITS) + count


@inline
def unpack_word(word: int, layout: BitLayout) -> tuple[int, int, int]:
    """Return the gradient, hessian and count fields of a word."""
    return (
        (word >> layout.gradient_shift) & layout.gradient_mask,
        (word >> COUNT_BITS) & layout.hessian_mask,
        word & layout.count_mask,
    )
