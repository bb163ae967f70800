"""Detect CPU contention from other processes, and temporarily reduce the thread count.

A parallel region ends only after each of its threads has been scheduled on a core. Under contention
that takes milliseconds, and even a small tree needs several regions. Results do not depend on the
thread count.
"""

import sys
import time

_MIN_REGION_SECONDS = 0.0005
"""Shorter regions are ignored, because they cannot have waited for a descheduled thread."""
_WINDOW_SECONDS = 0.03
"""The total duration of the regions over which CPU utilization is measured."""
_MIN_THROTTLE_SECONDS = 0.3
"""The minimum duration of a reduced thread count."""
_MIN_UTILIZATION = 0.7
"""Throttle when the threads receive less than this fraction of their cores' time."""
_HAS_PRECISE_CPU_CLOCK = sys.platform != "win32"  # Windows counts CPU time in steps of 16 ms.


class ContentionMonitor:
    """Compares the CPU time that parallel regions receive with `n_threads` times their duration."""

    def __init__(self) -> None:
        self._throttled_thread_count = 1
        self._throttle_deadline = 0.0
        self._reset_window()

    def _reset_window(self) -> None:
        self._wall_seconds = 0.0
        self._requested_cpu_seconds = 0.0
        self._caller_cpu_seconds = 0.0
        self._other_threads_cpu_baseline = _get_other_threads_cpu_time()

    def limit_thread_count(self, n_threads: int) -> int:
        """Return `n_threads`, or fewer while throttled."""
        if time.monotonic() < self._throttle_deadline:
            return min(n_threads, self._throttled_thread_count)
        return n_threads

    def record_region(self, n_threads: int, wall_seconds: float, caller_cpu_seconds: float) -> None:
        """Record a parallel region's duration, and the CPU time of the thread that opened it."""
        if wall_seconds < _MIN_REGION_SECONDS or not _HAS_PRECISE_CPU_CLOCK:
            return
        self._wall_seconds += wall_seconds
        self._caller_cpu_seconds += caller_cpu_seconds
        self._requested_cpu_seconds += n_threads * wall_seconds
        if self._wall_seconds >= _WINDOW_SECONDS:
            self._throttle_if_contended()
            self._reset_window()

    def _throttle_if_contended(self) -> None:
        other_cpu_seconds = _get_other_threads_cpu_time() - self._other_threads_cpu_baseline
        # The difference can be negative, and is then meaningless, if the calling thread changed.
        is_valid = other_cpu_seconds >= -_MIN_REGION_SECONDS
        cpu_seconds = self._caller_cpu_seconds + other_cpu_seconds
        if is_valid and cpu_seconds < _MIN_UTILIZATION * self._requested_cpu_seconds:
            self._throttled_thread_count = max(1, int(cpu_seconds / self._wall_seconds))
            throttle_seconds = max(_MIN_THROTTLE_SECONDS, 4 * self._wall_seconds)
            self._throttle_deadline = time.monotonic() + throttle_seconds


def _get_other_threads_cpu_time() -> float:
    """Return the CPU seconds used so far by this process, excluding the calling thread."""
    return time.process_time() - time.thread_time()
