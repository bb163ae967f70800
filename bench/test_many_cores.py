"""An estimate of a fit on more cores than the machine has.

The fit is planned for many threads, but its tasks run one at a time, and each is timed. The
critical path adds up all that is serial (Python, the planner) and, for each phase, the time until
its last task would end. It leaves out the memory bandwidth that real cores would share.
"""

import collections
import functools
import heapq
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from bench import data
from bench.libraries import OURS, ModelSize, fit_gbdt_fast
from gbdt_fast.engine.jit.compiler import call_by_address, erase_type
from gbdt_fast.engine.parallel import scheduler

N_CORES = 16
PHASE_SECONDS, REGION_SECONDS = 2e-6, 10e-6
"""Assumed costs of dispatching a phase's tasks, and of waking the threads for a region."""
PLANNER = -1

_clock_gettime = numba.types.ExternalFunction(
    "clock_gettime", numba.int32(numba.int32, numba.uintp)
)


@numba.njit
def _time_kernel_call(adapter, kernel, job, task, clock):
    _clock_gettime(time.CLOCK_MONOTONIC, clock[0].ctypes.data)
    result = call_by_address(adapter, kernel, job, task, 0)
    _clock_gettime(time.CLOCK_MONOTONIC, clock[1].ctypes.data)
    return result, clock[1, 0] - clock[0, 0] + 1e-9 * (clock[1, 1] - clock[0, 1])


@numba.njit
def _run_tasks_serially(work, plan, job, n_tasks):
    """Return the number and the seconds of each task. Each phase ends with the planner's."""
    (address, adapter), clock, log = erase_type(job), np.zeros((2, 2), np.int64), []
    while True:
        for task in range(n_tasks):
            log.append((task, _time_kernel_call(adapter, work, address, task, clock)[1]))
        n_tasks, seconds = _time_kernel_call(adapter, plan, address, 0, clock) if plan else (0, 0.0)
        log.append((PLANNER, seconds))
        if n_tasks == 0:
            return np.array(log)


def _time_call(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _map_serially(function, parts):
    """Do the same for a `ThreadPoolExecutor`."""
    seconds = [_time_call(function, part) for part in parts]
    return np.array([*enumerate(seconds), (PLANNER, 0.0)])


def time_tasks(fit):
    """Return the log of a fit's tasks, its number of regions, and the time outside them."""
    logs, region_seconds = [], []

    def record(run_serially, *arguments):
        region_seconds.append(_time_call(lambda: logs.append(run_serially(*arguments))))
        return []

    def launch(kernels, job, n_tasks, *_):
        record(_run_tasks_serially, *kernels, job, n_tasks)
        return scheduler._STATUS_DONE

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ThreadPoolExecutor, "map", lambda _, *work: record(_map_serially, *work))
        for key, launcher in list(scheduler._linked_launchers.items()):
            patch.setitem(
                scheduler._linked_launchers, key, functools.partial(launch, launcher.args[1:3])
            )
        total = _time_call(lambda: fit(n_jobs=N_CORES))
    return np.concatenate(logs), len(logs), total - sum(region_seconds)


def estimate_critical_path(fit):
    """Return the parts of the path, from each task's median time in three runs."""
    fit(n_jobs=N_CORES)  # Links every kernel.
    logs, n_regions, serial_seconds = zip(*(time_tasks(fit) for _ in range(3)), strict=True)
    path, finish_times = collections.Counter(Python=np.median(serial_seconds)), [0.0] * N_CORES
    for task, seconds in np.median(logs, axis=0).tolist():
        if task == PLANNER:
            path.update({"tasks": max(finish_times), "planner": seconds, "dispatch": PHASE_SECONDS})
            finish_times = [0.0] * N_CORES
        else:
            heapq.heapreplace(finish_times, finish_times[0] + seconds)
    path["dispatch"] += n_regions[0] * REGION_SECONDS
    return path


@pytest.mark.parametrize("leaves", [31, 255])
def test_critical_path(timer, leaves):
    fit = functools.partial(fit_gbdt_fast, data.make_dense_table(1_000_000, 28), ModelSize(leaves))
    case = f"Estimate for {N_CORES} cores, 1M x 28, {leaves} leaves"
    parts = estimate_critical_path(fit)
    timer.record_time(case, OURS, sum(parts.values()))
    for name, seconds in parts.items():
        timer.record_time(case, f"of which {name}", seconds)
    timer.time_function(case, "one thread, measured", lambda: fit(n_jobs=1), is_peer=False)
