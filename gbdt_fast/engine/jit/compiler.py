"""The kernel decorators, and the type erasure that lets one driver call any task by address.

A *job* is the tuple or NamedTuple of arrays and scalars that all tasks of a parallel call share.

Kernels work in buffers that the caller owns, so Numba's reference counting is disabled: it would
add a contended atomic operation to every slice.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba._dispatcher import compute_fingerprint
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from gbdt_fast.engine.jit.dispatchers import EntryPointDispatcher, HelperDispatcher

CALL_FAILED = -1
"""The result of `call_by_address` when the kernel raises an exception."""

_I64 = ir.IntType(64)
_ADAPTER_TYPE = ir.FunctionType(_I64, [_I64] * 4)
"""`adapter(kernel_address, job_address, task_index, worker) -> result`."""

_DEFAULT_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "_nrt": False,
    "forceinline": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

_by_reference_classes: set[Any] = set()


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a helper that LLVM always inlines, so that its callers' loops can vectorize."""
    return _create_dispatcher(HelperDispatcher, function, forceinline=True)


def inline_view[F: Callable[..., Any]](function: F) -> F:
    """Compile a helper that returns an array view.

    Without reference counting, that works only if Numba inlines the helper in its own IR.
    """
    return _create_dispatcher(HelperDispatcher, function, inline="always")


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a serial function that only other kernels call."""
    return _create_dispatcher(HelperDispatcher, function)


def task[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel `(job, task_index, worker)` for the scheduler to run in parallel."""
    return _create_dispatcher(EntryPointDispatcher, function)


def entry_point[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that Python calls directly. It releases the GIL."""
    return _create_dispatcher(EntryPointDispatcher, function, nogil=True, no_cpython_wrapper=False)


def parallel_driver[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel with a task's calling convention, whose `prange` opens a parallel region."""
    return _create_dispatcher(EntryPointDispatcher, function, parallel=True)


def _create_dispatcher[F: Callable[..., Any]](
    dispatcher_class: type[HelperDispatcher | EntryPointDispatcher], function: F, **options: Any
) -> F:
    return cast(F, dispatcher_class(function, {}, _DEFAULT_OPTIONS | options))


def by_reference[C: Callable[..., Any]](tuple_class: C) -> C:
    """Pass a large NamedTuple to tasks by pointer. Tasks can then only read its fields by name.

    Passed by value, it costs a copy of at least seven words per array on every call.
    """
    _by_reference_classes.add(tuple_class)
    return tuple_class


class _ReferenceType(types.Type):
    """The Numba type of a pointer to a `by_reference` NamedTuple."""

    def __init__(self, tuple_type: Any) -> None:
        self.tuple_type = tuple_type
        super().__init__(f"Reference({tuple_type})")


def _get_parameter_type(value_type: Any) -> Any:
    """Return the type with which a value of `value_type` is passed to a task."""
    if getattr(value_type, "instance_class", None) in _by_reference_classes:
        return _ReferenceType(value_type)
    return value_type


@register_model(_ReferenceType)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference_type: Any) -> None:
        pointer_type = manager.lookup(reference_type.tuple_type).get_value_type().as_pointer()
        super().__init__(manager, reference_type, pointer_type)


@infer_getattr
class _ReferenceAttributes(AttributeTemplate):
    key = _ReferenceType

    def generic_resolve(self, reference_type: Any, name: str) -> Any:
        tuple_type = reference_type.tuple_type
        return _get_parameter_type(tuple_type[tuple_type.fields.index(name)])


@lower_getattr_generic(_ReferenceType)
def _lower_field_access(
    _context: Any, builder: Any, reference_type: Any, pointer: Any, name: str
) -> Any:
    tuple_type = reference_type.tuple_type
    field_index = tuple_type.fields.index(name)
    field_pointer = cgutils.gep_inbounds(builder, pointer, 0, field_index)
    if isinstance(_get_parameter_type(tuple_type[field_index]), _ReferenceType):
        return field_pointer
    return _load_invariant(builder, field_pointer)


def _load_invariant(builder: Any, pointer: Any) -> Any:
    """Load a value one scalar at a time, and mark each load as invariant for LLVM."""
    value_type = pointer.type.pointee
    if not isinstance(value_type, ir.Aggregate):
        scalar = builder.load(pointer)
        scalar.set_metadata("invariant.load", builder.module.add_metadata([]))
        return scalar
    aggregate = value_type(ir.Undefined)
    for index in range(len(value_type)):
        member = _load_invariant(builder, cgutils.gep_inbounds(builder, pointer, 0, index))
        aggregate = builder.insert_value(aggregate, member, index)
    return aggregate


def compute_type_fingerprint(job: Any) -> bytes:
    """Return a key that identifies the type of `job`, many times faster than `numba.typeof`."""
    return compute_fingerprint(job)


def make_task_signature(job_type: Any) -> tuple[Any, ...]:
    """Return the Numba types of a task's arguments: the job, the task index and the worker."""
    return _get_parameter_type(job_type), types.int64, types.int64


def get_task_address(dispatcher: Any, job_type: Any) -> int:
    """Load or compile a task for `job_type`, and return the address of its machine code."""
    signature = make_task_signature(job_type)
    dispatcher.compile(signature)
    compile_result = dispatcher.overloads[signature]
    return compile_result.library.get_pointer_to_function(compile_result.fndesc.llvm_func_name)


@intrinsic
def erase_type(_typing: Any, job: Any) -> Any:
    """Return `(job_address, adapter_address)`, with which `call_by_address` can pass `job` on.

    The first points to a copy of `job` on the stack, which is valid until the caller returns. The
    second points to a generated function that calls a task with that copy as its typed argument.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        adapter = _define_adapter(context, builder.module, job, args[0].type)
        pointers = [cgutils.alloca_once_value(builder, args[0]), adapter]
        addresses = [builder.ptrtoint(pointer, _I64) for pointer in pointers]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, 2)(job), generate


def _define_adapter(context: Any, module: Any, job_type: Any, llvm_job_type: Any) -> Any:
    """Add a function of `_ADAPTER_TYPE` to `module`, for tasks that take a `job_type`."""
    adapter = ir.Function(module, _ADAPTER_TYPE, module.get_unique_name("adapter"))
    adapter.linkage = "internal"
    builder = ir.IRBuilder(adapter.append_basic_block())
    kernel_address, job_address, task_index, worker = adapter.args
    parameter_types = make_task_signature(job_type)
    kernel_type = context.call_conv.get_function_type(types.int64, parameter_types)
    job_pointer = builder.inttoptr(job_address, llvm_job_type.as_pointer())
    is_by_value = parameter_types[0] == job_type
    arguments = [builder.load(job_pointer) if is_by_value else job_pointer, task_index, worker]
    callee = builder.inttoptr(kernel_address, kernel_type.as_pointer())
    status, result = context.call_conv.call_function(
        builder, callee, types.int64, parameter_types, arguments
    )
    builder.ret(builder.select(status.is_error, _I64(CALL_FAILED), result))
    return adapter


@intrinsic
def call_by_address(
    _typing: Any, _adapter: Any, _kernel: Any, _job: Any, _task_index: Any, _worker: Any
) -> Any:
    """Call the task at address `_kernel`, with the `_adapter` and `_job` from `erase_type`.

    Return the task's result, 0 if that is None, or `CALL_FAILED`.
    """

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], _ADAPTER_TYPE.as_pointer()), args[1:])

    return types.int64(*[types.int64] * 5), generate
