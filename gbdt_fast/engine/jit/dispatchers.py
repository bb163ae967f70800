"""Numba dispatchers and pipelines, customized to compile less and to use this package's cache.

An *entry point* is a kernel that becomes machine code and is cached. A *helper* is a function that
only kernels call: it stays LLVM IR, and is optimized as part of each entry point that uses it.

Only this module and `compiler` use Numba's private APIs, so check them first if a new Numba release
breaks the package.
"""

import contextlib
import functools
import gc
import logging
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding
from numba import types
from numba.core import codegen, compiler, registry, serialize, sigutils
from numba.core.runtime import rtsys
from numba.np.ufunc import parallel

from gbdt_fast.engine.jit import cache
from gbdt_fast.engine.jit.cpu_targets import CpuTarget

cache_miss_hooks: list[Callable[[cache.CacheKey], None]] = []
"""Called with the key of a kernel that is not cached. A hook may add that kernel to the cache."""


class _CodeLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Run Numba's per-function passes, but build no pass manager for mere declarations."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)


class _HelperLibrary(_CodeLibrary):
    """The code of a helper, which stays LLVM IR until it is linked into an entry point.

    By default Numba optimizes a function and emits its machine code, and repeats both at every
    level of the call graph above it, although only the top-level copy ever runs.
    """

    @property
    def codegen(self) -> Any:
        return self  # Numba only calls `set_env` on it.

    def set_env(self, _name: str, _environment: Any) -> None:
        pass

    def get_pointer_to_function(self, _name: str) -> int:
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _EntryPointLibrary(_CodeLibrary):
    """An entry point and all its callees, optimized as one module and compiled to machine code."""

    def serialize_using_object_code(self) -> tuple[str, str, tuple[bytes, bytes]]:
        """Serialize the object code, with empty stubs instead of the functions' IR.

        Numba keeps the IR so that callers can inline it, and parsing it is a third of a load.
        """
        names = (function.name for function in self.get_defined_functions())
        stubs = "\n".join(f'define void @"{name}"() {{ unreachable }}' for name in names)
        bitcode = llvmlite.binding.parse_assembly(stubs).as_bitcode()
        return self.name, "object", (self._get_compiled_object(), bitcode)


class _HelperPipeline(compiler.Compiler):
    library_class: type[_CodeLibrary] = _HelperLibrary

    def compile_extra(self, function: Any) -> Any:
        library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        return super().compile_extra(function)


class _EntryPointPipeline(_HelperPipeline):
    library_class = _EntryPointLibrary


class HelperDispatcher(registry.CPUDispatcher):
    """The dispatcher of a function that only kernels call."""

    def __init__(self, function: Any, local_types: Any, options: dict[str, Any]) -> None:
        super().__init__(function, local_types, options, _HelperPipeline)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Widen literal types, so that Numba does not specialize for each constant argument."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


class EntryPointDispatcher(registry.CPUDispatcher):
    """The dispatcher of a function that is compiled to machine code and cached."""

    def __init__(self, function: Any, local_types: Any, options: dict[str, Any]) -> None:
        super().__init__(function, local_types, options, _EntryPointPipeline)
        self._cache = _DispatcherCache(self)

    @property
    def _numba_type_(self) -> Any:
        """Present this function to calling kernels as a helper, so each compiles its own copy."""
        return types.Dispatcher(self._helper_dispatcher)

    @functools.cached_property
    def _helper_dispatcher(self) -> HelperDispatcher:
        options = self.targetoptions | {"no_cpython_wrapper": True}
        return HelperDispatcher(self.py_func, self.locals, options)

    def compile(self, signature: Any) -> Any:
        """Load or compile the function for `signature`, and return the compiled callable."""
        if self.targetoptions.get("parallel"):  # Numba is about to start its thread pool.
            _create_thread_pool_init_lock()
        with _pause_garbage_collection():
            return super().compile(signature)

    def get_cache_key(self, signature: Any) -> cache.CacheKey:
        """Return the cache key of this function's machine code for `signature`."""
        target = CpuTarget(*self.targetctx.codegen().magic_tuple()[1:])
        argument_types = repr(_get_argument_types(signature))
        return cache.CacheKey(self.__module__, self.__name__, argument_types, target)


def _get_argument_types(signature: Any) -> tuple[Any, ...]:
    return tuple(sigutils.normalize_signature(signature)[0])


def _create_thread_pool_init_lock() -> None:
    """Create the lock that guards the start of Numba's thread pool, without starting a process.

    Numba creates it in the default `multiprocessing` context. That fixes the start method, so that
    the user's `set_start_method` fails. Under `forkserver` it also launches a resource tracker by
    running `sys.executable`, which in an embedded or frozen Python is the application itself. A
    lock of an explicit context gives the same protection, and one of `fork` needs no tracker.
    """
    import multiprocessing  # Deferred, because single-row prediction does not need it.

    if parallel._backend_init_process_lock is None:
        method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
        with contextlib.suppress(OSError):  # Without semaphores, Numba warns and uses no lock.
            parallel._backend_init_process_lock = multiprocessing.get_context(method).RLock()


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the collector, which would repeatedly traverse a compilation's many objects."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _DispatcherCache:
    """Numba's cache interface over `cache`. Numba's own cache misses changes to a callee's file."""

    cache_path = None

    def __init__(self, dispatcher: EntryPointDispatcher) -> None:
        self._dispatcher = dispatcher

    def load_overload(self, signature: Any, context: Any) -> Any:
        key = self._dispatcher.get_cache_key(signature)
        if (payload := cache.read_kernel(key)) is None:
            _log_compilation_notice(key.target)
            for hook in cache_miss_hooks:
                hook(key)
            if (payload := cache.read_kernel(key)) is None:
                return None
        # Initializing Numba's runtime (NRT) imports the full compiler and compiles the memory
        # manager, so do it only for code that refers to it.
        if b"NRT_" in payload:
            rtsys.initialize(context)
        argument_types, reduced_result = pickle.loads(payload)
        # Two NamedTuple classes with the same name and fields have the same key.
        if argument_types != _get_argument_types(signature):
            return None
        return compiler.CompileResult._rebuild(context, *reduced_result)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        if compile_result.library.has_dynamic_globals:  # Addresses valid only in this process.
            return
        reduced_result = compile_result._replace(type_annotation=None)._reduce()
        payload = serialize.dumps((_get_argument_types(signature), reduced_result))
        key = self._dispatcher.get_cache_key(signature)
        cache.write_kernel(key, payload, cache.find_writable_directory())


@functools.cache
def _log_compilation_notice(target: CpuTarget) -> None:
    """Log once per process that kernels are being compiled, and why if the wheel has some."""
    message = "gbdt-fast is compiling kernels for this machine. This takes a while, and is cached."
    if requirements := cache.find_unmet_requirements(target):
        message += f" The installed precompiled kernels require {requirements}."
    logging.getLogger("gbdt_fast").warning(message)
