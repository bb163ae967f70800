"""SIMD, prefetch and atomic operations that Numba does not expose, in portable LLVM IR.

Each `@intrinsic` function receives the Numba types of its arguments. It returns a signature and a
code generator, whose `args` are the LLVM values of the same arguments. None checks bounds.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

SEARCH_WIDTH = 16
"""The number of values that `count_at_least` compares in one vector operation."""

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_BYTE_POINTER = ir.IntType(8).as_pointer()


def _get_element_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Return a pointer to `array[index]`, where `args` starts with `array, index`."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]])


def _get_vector_pointer(context: Any, builder: Any, signature: Any, args: Any, n_lanes: int) -> Any:
    """Return a pointer to `array[index : index + n_lanes]` as an LLVM vector."""
    vector_type = ir.VectorType(context.get_data_type(signature.args[0].dtype), n_lanes)
    element_pointer = _get_element_pointer(context, builder, signature, args)
    return builder.bitcast(element_pointer, vector_type.as_pointer())


def _broadcast_scalar(builder: Any, value: Any, n_lanes: int) -> Any:
    undefined = ir.VectorType(value.type, n_lanes)(ir.Undefined)
    vector = builder.insert_element(undefined, value, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, n_lanes)(None))


@intrinsic
def prefetch(_typing: Any, array: Any, index: Any) -> Any:
    """Prefetch `array[index]` into the CPU cache."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _get_element_pointer(context, builder, signature, args)
        _emit_prefetch(builder, builder.bitcast(pointer, _BYTE_POINTER))

    return types.void(array, index), generate_ir


@intrinsic
def prefetch_address(_typing: Any, address: Any) -> Any:
    """Prefetch a raw `address` into the CPU cache. An invalid address is harmless."""

    def generate_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        _emit_prefetch(builder, builder.inttoptr(args[0], _BYTE_POINTER))

    return types.void(types.int64), generate_ir


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _I32, _I32, _I32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], function_type)
    read_access, max_locality, data_cache = _I32(0), _I32(3), _I32(1)
    builder.call(function, [pointer, read_access, max_locality, data_cache])


@intrinsic
def count_at_least(_typing: Any, array: Any, start: Any, value: Any) -> Any:
    """Count the floats in `array[start : start + SEARCH_WIDTH]` that are `>= value`."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _get_vector_pointer(context, builder, signature, args, SEARCH_WIDTH)
        values = builder.load(pointer, align=4)
        mask = builder.fcmp_ordered(">=", values, _broadcast_scalar(builder, args[2], SEARCH_WIDTH))
        return builder.ctpop(builder.zext(builder.bitcast(mask, ir.IntType(SEARCH_WIDTH)), _I64))

    return types.uint64(array, start, array.dtype), generate_ir


@intrinsic
def add_float64x4(_typing: Any, array: Any, start: Any, values: Any) -> Any:
    """Compute `array[start : start + 4] += values` in one vector operation."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _get_vector_pointer(context, builder, signature, args, 4)
        addend = ir.VectorType(ir.DoubleType(), 4)(ir.Undefined)
        for lane in range(4):
            value = builder.extract_value(args[2], lane)
            addend = builder.insert_element(addend, value, _I32(lane))
        builder.store(builder.fadd(builder.load(pointer, align=8), addend), pointer, align=8)

    return types.void(array, start, types.UniTuple(types.float64, 4)), generate_ir


@intrinsic
def prefix_sum_int64x8(_typing: Any, source: Any, start: Any, target: Any, carry: Any) -> Any:
    """Set `target[start : start + 8] = carry + cumsum(source[start : start + 8])`.

    Return the last sum, which is the `carry` for the next eight values.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = builder.load(_get_vector_pointer(context, builder, signature, args, 8), align=8)
        for shift in (1, 2, 4):
            lanes = ir.VectorType(_I32, 8)([8 + lane - shift for lane in range(8)])
            sums = builder.add(sums, builder.shuffle_vector(sums.type(None), sums, lanes))
        pointer = _get_vector_pointer(context, builder, signature, (args[2], args[1]), 8)
        builder.store(builder.add(sums, _broadcast_scalar(builder, args[3], 8)), pointer, align=8)
        return builder.add(args[3], builder.extract_element(sums, _I32(7)))

    return types.int64(source, types.int64, source, types.int64), generate_ir


@intrinsic
def flush_marginal_sums(_typing: Any, grid: Any, row_sums: Any, column_sums: Any) -> Any:
    """Add the sums of a flat 16 x 16 int64 `grid` to `row_sums` and `column_sums`, and zero it."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def get_pointer(array: Any, start: int) -> Any:
            return _get_vector_pointer(context, builder, signature, (array, _I64(start)), 16)

        def add_adjacent_lanes(first: Any, second: Any) -> Any:
            masks = (ir.VectorType(_I32, 16)(list(range(parity, 32, 2))) for parity in (0, 1))
            return builder.add(*(builder.shuffle_vector(first, second, mask) for mask in masks))

        vectors = []
        for start in range(0, 256, 16):
            vectors.append(builder.load(get_pointer(args[0], start), align=8))
            builder.store(vectors[-1].type(None), get_pointer(args[0], start), align=8)
        sums_by_column = functools.reduce(builder.add, vectors)
        while len(vectors) > 1:
            vectors = list(map(add_adjacent_lanes, vectors[::2], vectors[1::2], strict=True))
        sums_by_row = vectors[0]
        for array, sums in ((args[1], sums_by_row), (args[2], sums_by_column)):
            previous_sums = builder.load(get_pointer(array, 0), align=8)
            builder.store(builder.add(previous_sums, sums), get_pointer(array, 0), align=8)

    return types.void(grid, grid, grid), generate_ir


@intrinsic
def shuffle_x8(
    _typing: Any, source: Any, source_start: Any, order: Any, target: Any, target_start: Any
) -> Any:
    """Set `target[target_start + i] = source[source_start + k]` for `i` in `range(8)`.

    `k` is byte `i` of the uint64 `order`.
    """

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = builder.load(_get_vector_pointer(context, builder, signature, args, 8), align=4)
        order_bytes = builder.bitcast(args[2], ir.VectorType(ir.IntType(8), 8))
        source_lanes = builder.zext(order_bytes, ir.VectorType(_I32, 8))
        shuffled = values
        for lane in map(_I32, range(8)):
            value = builder.extract_element(values, builder.extract_element(source_lanes, lane))
            shuffled = builder.insert_element(shuffled, value, lane)
        target_pointer = _get_vector_pointer(context, builder, signature, args[3:], 8)
        builder.store(shuffled, target_pointer, align=4)

    return types.void(source, types.int64, types.uint64, source, types.int64), generate_ir


@intrinsic
def load_scalar(_typing: Any, address: Any, dtype: Any) -> Any:
    """Load one `dtype` value from a raw `address`, which need not be aligned."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer_type = context.get_data_type(signature.return_type).as_pointer()
        return builder.load(builder.inttoptr(args[0], pointer_type), align=1)

    return dtype.instance_type(types.int64, dtype), generate_ir


@intrinsic
def bitcast(_typing: Any, value: Any, dtype: Any) -> Any:
    """Reinterpret the bits of `value` as a `dtype` of the same width."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return dtype.instance_type(value, dtype), generate_ir


@intrinsic
def multiply_add(_typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute `a * b + c`, as a fused multiply-add if the CPU supports it."""

    def generate_ir(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        double = ir.DoubleType()
        function_type = ir.FunctionType(double, [double] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [double], function_type)
        return builder.call(function, args)

    return types.float64(types.float64, types.float64, types.float64), generate_ir


@intrinsic
def atomic_add(_typing: Any, array: Any, index: Any, increment: Any) -> Any:
    """Atomically add `increment` to the int64 `array[index]`, and return its previous value."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _get_element_pointer(context, builder, signature, args)
        return builder.atomic_rmw("add", pointer, args[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), generate_ir


@intrinsic
def atomic_load(_typing: Any, array: Any, index: Any) -> Any:
    """Atomically read the int64 `array[index]`, with acquire ordering."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _get_element_pointer(context, builder, signature, args)
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(array, types.int64), generate_ir


@intrinsic
def atomic_store(_typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Atomically write the int64 `array[index]`. Release ordering publishes all earlier writes."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _get_element_pointer(context, builder, signature, args)
        builder.store_atomic(args[2], pointer, "release", 8)

    return types.void(array, types.int64, types.int64), generate_ir
