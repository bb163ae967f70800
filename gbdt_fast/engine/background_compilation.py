"""Compile the slowest tasks in worker processes, before they are needed.

Numba holds a global lock while it compiles, so only another process can use an idle core. Workers
start on a cache miss for an earlier kernel, and write their results to the kernel cache. If a
worker fails, its task is compiled in this process as usual.
"""

import atexit
import contextlib
import multiprocessing
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba

from gbdt_fast.engine.jit import cache, compile_worker, dispatchers
from gbdt_fast.engine.jit.compiler import make_task_signature
from gbdt_fast.engine.parallel.scheduler import TaskFunction, resolve_thread_count

_WORKER_TIMEOUT_SECONDS = 120


class _PendingTask(NamedTuple):
    dispatcher: Any
    make_example_job: Callable[[], Any]
    trigger_modules: tuple[str, ...]


_pending_tasks: list[_PendingTask] = []
_workers: dict[cache.CacheKey, subprocess.Popen[bytes]] = {}


def register_task(
    task: TaskFunction, make_example_job: Callable[[], Any], trigger_modules: tuple[str, ...]
) -> None:
    """Register a slow-to-compile task for background compilation.

    Args:
        task: A function under the `task` decorator.
        make_example_job: Returns a job of the type that `task` takes. It must not run a kernel.
        trigger_modules: The `__name__` of each module or package in which a kernel's cache miss
            implies that `task` will be needed too.
    """
    _pending_tasks.append(_PendingTask(task, make_example_job, trigger_modules))


def _handle_cache_miss(missing_key: cache.CacheKey) -> None:
    """Start the workers that this miss triggers, and wait if one is compiling `missing_key`."""
    triggered_tasks = [
        task for task in _pending_tasks if missing_key.module.startswith(task.trigger_modules)
    ]
    for task in triggered_tasks:
        _pending_tasks.remove(task)
        signature = make_task_signature(numba.typeof(task.make_example_job()))
        key = task.dispatcher.get_cache_key(signature)
        if _has_idle_core() and _can_start_worker() and cache.read_kernel(key) is None:
            with contextlib.suppress(OSError):
                _workers[key] = _start_worker(key, signature)
    if missing_key in _workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            _workers.pop(missing_key).wait(_WORKER_TIMEOUT_SECONDS)


def _has_idle_core() -> bool:
    # In a process pool, the sibling processes occupy the other cores.
    is_child_process = multiprocessing.parent_process() is not None
    return not is_child_process and resolve_thread_count(None) > 1


def _can_start_worker() -> bool:
    # In an embedded or frozen Python, `sys.executable` may be the application itself.
    has_interpreter = Path(sys.executable or "").name.lower().startswith("python")
    return has_interpreter and cache.find_writable_directory() is not None


def _start_worker(key: cache.CacheKey, signature: Any) -> subprocess.Popen[bytes]:
    arguments = [key.module, key.function, *map(str, sys.path)]
    # A pipe's buffer may be smaller than the signature, and would block until the worker reads it.
    with tempfile.TemporaryFile() as signature_file:
        pickle.dump(signature, signature_file)
        signature_file.seek(0)
        worker = subprocess.Popen(
            [sys.executable, "-P", compile_worker.__file__, *arguments],
            stdin=signature_file,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    atexit.register(_kill_worker, worker)
    return worker


def _kill_worker(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    worker.wait()


dispatchers.cache_miss_hooks.append(_handle_cache_miss)
