"""A work-stealing scheduler that runs the tasks of any kernel on Numba's thread pool.

Kernels are passed by address, so Numba's slow parallel compiler runs once for the package rather
than once per kernel. A job may have many phases within one parallel region: the thread that
finishes the last task of a phase plans the next phase. There are no barriers, so a job also
completes if its threads start late or run one after another.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba import prange, types

from gbdt_fast.engine.arrays import Array, ceil_div, round_up
from gbdt_fast.engine.jit.compiler import (
    CALL_FAILED,
    call_by_address,
    compute_type_fingerprint,
    entry_point,
    erase_type,
    get_task_address,
    inline,
    kernel,
    parallel_driver,
)
from gbdt_fast.engine.jit.intrinsics import atomic_add, atomic_load, atomic_store
from gbdt_fast.engine.jit.numerics import cast_to_int64
from gbdt_fast.engine.parallel.contention import ContentionMonitor

type TaskFunction = Callable[[Any, int, int], Any]
"""A kernel `(job, task_index, worker)` under the `task` decorator."""
type _LinkedLauncher = Callable[[Any, int, int, Array], int]
"""`(job, n_tasks, n_threads, scheduler_state) -> status`, bound to the addresses of its kernels."""

# `scheduler_state` is an int64 array of atomic counters: the job's status, the number of unfinished
# tasks in the phase, and the length of each worker's queue. The stride prevents false sharing.
_COUNTER_STRIDE = 16
_STATUS_INDEX = 0
_UNFINISHED_INDEX = _COUNTER_STRIDE
_FIRST_QUEUE_INDEX = 2 * _COUNTER_STRIDE

_STATUS_RUNNING = 0
_STATUS_DONE = 1
_STATUS_FAILED = 2

_SPINS_BEFORE_YIELD = 2000
"""An idle worker polls the queues this many times before it starts to yield its core."""
_MAX_GIL_WAIT_YIELDS = 400
"""Bounds the wait in `_wait_for_gil`, because `_gil_busy_flag` is only a hint."""

_MAX_CHUNKS = 64
"""The maximum number of row chunks, which bounds the per-chunk partial sums."""
_DEFAULT_CHUNK_ROWS = 1 << 13
"""The smallest chunk that justifies the overhead of a task when there are few outputs."""
_MIN_CHUNK_ROWS = 1 << 9
_MIN_CHUNK_SCORES = 1 << 18
"""With many outputs, a chunk with this many raw scores (rows times outputs) justifies a task."""
_TARGET_CHUNK_COUNT = 16
"""Chunks are made smaller than the default only to reach about this many."""

_yield_cpu = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)
_linked_launchers: dict[tuple[TaskFunction, TaskFunction | None, bytes], _LinkedLauncher] = {}
_gil_busy_flag = np.zeros(1, np.int64)
"""Nonzero while some thread is probably running Python code between two multi-phase jobs."""


class _ThreadPoolGuard:
    """Gives one Python thread at a time access to Numba's thread pool.

    The `workqueue` threading layer aborts on concurrent access, and GNU OpenMP terminates a child
    that was forked after the pool started. A caller that cannot acquire `lock` runs serially.
    """

    lock = threading.Lock()
    contention_monitor = ContentionMonitor()

    @classmethod
    def disable_after_fork(cls) -> None:
        """Hold `lock` forever in a forked child, if the parent had started the pool."""
        with contextlib.suppress(ValueError):  # Raised if the pool has not started.
            numba.threading_layer()
            cls.lock.acquire(blocking=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ThreadPoolGuard.disable_after_fork)


def resolve_thread_count(n_jobs: int | None) -> int:
    """Convert `n_jobs` to a thread count.

    -1 means all available cores, -2 all but one, and so on. None means all available cores, up to
    `OMP_NUM_THREADS`.
    """
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    n_cores = _count_available_cores()
    if n_jobs is None:
        omp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        return min(n_cores, int(omp_limit)) if omp_limit.isdigit() and int(omp_limit) else n_cores
    return max(1, n_cores + 1 + n_jobs)


@functools.cache
def _count_available_cores() -> int:
    import joblib  # Its count respects CPU affinity and container quotas.

    return int(min(joblib.cpu_count(), numba.config.NUMBA_NUM_THREADS))


def plan_row_chunks(n_rows: int, n_outputs: int = 1) -> tuple[int, int]:
    """Return `(chunk_size, n_chunks)` for a pass over the training rows with one task per chunk.

    All passes use the same size, so a row stays with one thread and in that core's cache. The size
    is independent of the thread count, and therefore so are floats that are summed by chunk. With
    many outputs and few rows, chunks are smaller so that there are enough tasks.
    """
    preferred_size = max(_MIN_CHUNK_SCORES // n_outputs, n_rows // _TARGET_CHUNK_COUNT)
    min_size = min(_DEFAULT_CHUNK_ROWS, round_up(preferred_size + 1, _MIN_CHUNK_ROWS))
    chunk_size = round_up(n_rows // _MAX_CHUNKS + 1, min_size)
    return chunk_size, ceil_div(n_rows, chunk_size)


def run_tasks(
    task_function: TaskFunction,
    job: Any,
    n_tasks: int,
    n_threads: int,
    plan_function: TaskFunction | None = None,
) -> None:
    """Call `task_function(job, task_index, worker)` for each `task_index` in `range(n_tasks)`.

    `worker` is less than `n_threads`, so it can index per-thread buffers.

    With a `plan_function`, the job has several phases. After each phase, one thread calls
    `plan_function(job, 0, worker)`, which returns the next phase's task count, or 0 to finish.
    """
    TaskLauncher(task_function, n_threads, plan_function)(job, n_tasks)


class TaskLauncher:
    """A reusable `run_tasks`. Every job must have the same Numba type as the first.

    It infers that type only once, because for a large job this takes as long as growing a small
    tree.
    """

    def __init__(
        self, task_function: TaskFunction, n_threads: int, plan_function: TaskFunction | None = None
    ) -> None:
        self._task_function = task_function
        self._plan_function = plan_function
        self._n_threads = n_threads
        self._launcher: _LinkedLauncher | None = None

    def __call__(self, job: Any, n_tasks: int) -> None:
        n_threads = self._n_threads if self._plan_function else min(self._n_threads, n_tasks)
        if n_threads == 0:
            return
        if (launcher := self._launcher) is None:
            launcher = self._launcher = _get_launcher(self._task_function, self._plan_function, job)
        if n_threads > 1 and _ThreadPoolGuard.lock.acquire(blocking=False):
            try:
                status = _run_in_thread_pool(launcher, job, n_tasks, n_threads)
            finally:
                _ThreadPoolGuard.lock.release()
        else:
            status = launcher(job, n_tasks, 1, _allocate_scheduler_state(1))
        if status != _STATUS_DONE:
            raise RuntimeError(
                f"kernel {self._task_function.__name__} raised an exception; "
                "this is a bug in gbdt-fast"
            )


def _run_in_thread_pool(launcher: _LinkedLauncher, job: Any, n_tasks: int, n_threads: int) -> int:
    """Run a job, restore Numba's thread count, and return the job's status."""
    monitor = _ThreadPoolGuard.contention_monitor
    n_threads = monitor.limit_thread_count(min(n_threads, numba.config.NUMBA_NUM_THREADS))
    if n_threads == 1:
        return launcher(job, n_tasks, 1, _allocate_scheduler_state(1))
    if (previous_n_threads := numba.get_num_threads()) != n_threads:
        numba.set_num_threads(n_threads)
    wall_start = time.perf_counter()
    cpu_start = time.thread_time()
    try:
        return launcher(job, n_tasks, n_threads, _allocate_scheduler_state(n_threads))
    finally:
        wall_seconds = time.perf_counter() - wall_start
        monitor.record_region(n_threads, wall_seconds, time.thread_time() - cpu_start)
        if previous_n_threads != n_threads:
            numba.set_num_threads(previous_n_threads)


def _allocate_scheduler_state(n_threads: int) -> Array:
    return np.zeros(_FIRST_QUEUE_INDEX + n_threads * _COUNTER_STRIDE, np.int64)


def _get_launcher(
    task_function: TaskFunction, plan_function: TaskFunction | None, job: Any
) -> _LinkedLauncher:
    """Return the launcher for these kernels and the type of `job`, linking it on first use."""
    key = task_function, plan_function, compute_type_fingerprint(job)
    if key not in _linked_launchers:
        _linked_launchers[key] = _link_launcher(task_function, plan_function, numba.typeof(job))
    return _linked_launchers[key]


def _link_launcher(
    task_function: TaskFunction, plan_function: TaskFunction | None, job_type: Any
) -> _LinkedLauncher:
    """Load or compile `_launch_job` and the kernels for `job_type`, and bind their addresses."""
    int64, int64_array = types.int64, types.int64[::1]
    # Calling the compiled function instead of its dispatcher avoids inferring the job's type again.
    launch_job = cast(Any, _launch_job).compile(
        (int64, int64, int64, int64_array, job_type, int64, int64, int64_array)
    )
    driver_arguments_type = types.Tuple((int64, int64, int64, int64, int64_array, int64_array))
    driver_address = get_task_address(_drive_job, driver_arguments_type)
    task_address = get_task_address(task_function, job_type)
    plan_address = get_task_address(plan_function, job_type) if plan_function else 0
    return functools.partial(launch_job, driver_address, task_address, plan_address, _gil_busy_flag)


@entry_point
def _launch_job(
    driver_address: int,
    task_address: int,
    plan_address: int,
    gil_busy_flag: Array,
    job: Any,
    n_tasks: int,
    n_threads: int,
    scheduler_state: Array,
) -> int:
    """Erase the job's type and call `_drive_job`. This is minimal: it compiles per job type."""
    job_address, job_adapter = erase_type(job)
    arguments, adapter = erase_type(
        (job_adapter, task_address, plan_address, job_address, gil_busy_flag, scheduler_state)
    )
    return int(call_by_address(adapter, driver_address, arguments, n_tasks, n_threads))


@kernel
def _wait_for_gil(gil_busy_flag: Array) -> None:
    """Spin for a bounded time, so as to return to Python when the GIL is probably free.

    A thread that finds the GIL held sleeps, and waking it takes longer than growing a small tree.
    """
    for _ in range(_MAX_GIL_WAIT_YIELDS):
        if atomic_load(gil_busy_flag, 0) == 0 and atomic_add(gil_busy_flag, 0, 1) == 0:
            return
        _yield_cpu()


@parallel_driver
def _drive_job(
    arguments: tuple[int, int, int, int, Array, Array], n_tasks: int, n_threads: int
) -> int:
    """Run all phases of a job on `n_threads` workers, and return its final status."""
    adapter, task_address, plan_address, job_address, gil_busy_flag, state = arguments
    if plan_address:
        atomic_store(gil_busy_flag, 0, 0)
    n_first_tasks = (
        n_tasks if n_tasks else call_by_address(adapter, plan_address, job_address, 0, 0)
    )
    _start_phase(state, n_first_tasks, n_threads)
    if n_threads == 1:
        _run_worker(adapter, task_address, plan_address, job_address, 0, n_threads, state)
    else:
        for index in prange(n_threads):
            worker = cast_to_int64(index)
            _run_worker(adapter, task_address, plan_address, job_address, worker, n_threads, state)
    if plan_address:
        _wait_for_gil(gil_busy_flag)
    return atomic_load(state, _STATUS_INDEX)


@kernel
def _run_worker(
    adapter: int,
    task_address: int,
    plan_address: int,
    job_address: int,
    worker: int,
    n_threads: int,
    scheduler_state: Array,
) -> None:
    """Claim and run tasks until the job finishes or fails."""
    n_idle_spins = 0
    while atomic_load(scheduler_state, _STATUS_INDEX) == _STATUS_RUNNING:
        task_index = _claim_task(scheduler_state, worker, n_threads)
        if task_index < 0:
            n_idle_spins += 1
            if n_idle_spins > _SPINS_BEFORE_YIELD:
                _yield_cpu()
            continue
        n_idle_spins = 0
        if call_by_address(adapter, task_address, job_address, task_index, worker) == CALL_FAILED:
            atomic_store(scheduler_state, _STATUS_INDEX, _STATUS_FAILED)
        elif atomic_add(scheduler_state, _UNFINISHED_INDEX, -1) == 1:
            n_next_tasks = 0
            if plan_address:
                n_next_tasks = call_by_address(adapter, plan_address, job_address, 0, worker)
            _start_phase(scheduler_state, n_next_tasks, n_threads)


@inline
def _start_phase(scheduler_state: Array, n_tasks: int, n_threads: int) -> None:
    """Distribute `n_tasks` round-robin over the workers' queues, or end the job if it has none."""
    if n_tasks <= 0:
        status = _STATUS_FAILED if n_tasks == CALL_FAILED else _STATUS_DONE
        atomic_store(scheduler_state, _STATUS_INDEX, status)
        return
    atomic_store(scheduler_state, _UNFINISHED_INDEX, n_tasks)
    for queue in range(min(n_threads, n_tasks)):
        queue_length = (n_tasks - queue - 1) // n_threads + 1
        atomic_store(scheduler_state, _FIRST_QUEUE_INDEX + queue * _COUNTER_STRIDE, queue_length)


@inline
def _claim_task(scheduler_state: Array, worker: int, n_threads: int) -> int:
    """Return the index of an unclaimed task, or -1 if there is none.

    The worker's own queue comes first, because that data is probably in its core's cache.
    """
    for offset in range(n_threads):
        queue = worker + offset - (n_threads if worker + offset >= n_threads else 0)
        counter_index = _FIRST_QUEUE_INDEX + queue * _COUNTER_STRIDE
        if atomic_load(scheduler_state, counter_index) > 0:
            queue_length = atomic_add(scheduler_state, counter_index, -1)
            if queue_length > 0:
                return int((queue_length - 1) * n_threads + queue)
    return -1
