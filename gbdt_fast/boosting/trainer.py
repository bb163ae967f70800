"""Schedules boosting runs on threads, calls the callbacks, and keeps a partial result."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from gbdt_fast.boosting.fit_result import FitResult
from gbdt_fast.boosting.run import BoostingRun

# Costs are in rows times features, as is `BoostingRun.tree_cost`.
_TREE_COST_PER_THREAD = 1 << 19
"""The cost of a tree that justifies each additional thread for growing it."""
_MAX_SERIAL_TREE_COST = 1 << 22
"""A more expensive tree is always grown by several threads, one tree at a time."""
_MIN_CONCURRENT_ROUND_COST = 1 << 17
"""A cheaper round takes less time than waking an output worker."""


class Progress(NamedTuple):
    """The argument that each callback receives after each boosting round.

    A callback that returns True stops training, and `train` returns the best model so far.

    Attributes:
        stage: The current stage of training, such as "Training", for display only. With
            `n_estimators="auto"` there are several stages, and each restarts `round` at 1.
        round: The number of completed rounds of the current booster.
        n_rounds: The expected total number of rounds. With early stopping it is an estimate, which
            grows while the validation metric improves.
        metrics: The round's entries in `Model.history`, such as `valid_rmse` and `train_rmse`.
            Without validation rows it has only the training metrics, which are computed on a
            sample of the rows.
    """

    stage: str
    round: int
    n_rounds: int
    metrics: dict[str, float]


Callback = Callable[[Progress], Any]


class StoppedByCallback(Exception):  # noqa: N818
    """A callback returned True."""


class Trainer:
    """Executes the boosting runs of one fit."""

    def __init__(self, callbacks: Sequence[Callback] = ()) -> None:
        self._callbacks = callbacks
        self.build_partial_result: Callable[[], FitResult] | None = None
        """Returns the best result so far if training is stopped. None before the first run."""
        self._has_checkpoint = False

    def train(self, stage: str, runs: Sequence[BoostingRun]) -> None:
        """Train every run to completion.

        A small tree parallelizes poorly, so on a small dataset each run gets a thread of its own.
        The callbacks then receive only the first run's progress, on the caller's thread.
        """
        if not self._has_checkpoint:
            self.build_partial_result = runs[0].build_result
        n_threads = runs[0].backend.task.n_threads
        threads_per_tree = min(n_threads, 1 + runs[0].tree_cost // _TREE_COST_PER_THREAD)
        if _can_train_concurrently(runs, n_threads, threads_per_tree):
            self._train_concurrently(stage, runs, n_threads)
            return
        for run in runs:
            n_output_workers = _choose_output_worker_count(run, n_threads, threads_per_tree)
            run_threads = threads_per_tree if n_output_workers == 1 else 1
            self._train_with_callbacks(stage, run, run_threads, n_output_workers)

    def set_checkpoint(self, build_result: Callable[[], FitResult]) -> None:
        """Use `build_result` as the partial result, in place of a later stage's first rounds."""
        self.build_partial_result = build_result
        self._has_checkpoint = True

    def _train_concurrently(self, stage: str, runs: Sequence[BoostingRun], n_threads: int) -> None:
        stop_event = threading.Event()
        with ThreadPoolExecutor(n_threads - 1) as pool:
            try:
                pending = [(run, pool.submit(_train_silently, run, stop_event)) for run in runs[1:]]
                self._train_with_callbacks(stage, runs[0], n_threads=1)
                # The caller's thread takes over the runs that the pool has not started.
                for run, future in reversed(pending):
                    if future.cancel():
                        _train_silently(run, stop_event)
                    else:
                        future.result()
            finally:
                stop_event.set()

    def _train_with_callbacks(
        self, stage: str, run: BoostingRun, n_threads: int, n_output_workers: int = 1
    ) -> None:
        for metrics in run.iterate_rounds(
            n_threads, require_metrics=bool(self._callbacks), n_output_workers=n_output_workers
        ):
            n_completed = len(run.rounds)
            progress = Progress(stage, n_completed, max(n_completed, run.expected_rounds), metrics)
            # Every callback sees the round, even if an earlier one requests a stop.
            stop_requests = [callback(progress) for callback in self._callbacks]
            if any(stop_requests):
                raise StoppedByCallback


def _can_train_concurrently(
    runs: Sequence[BoostingRun], n_threads: int, threads_per_tree: int
) -> bool:
    """Return whether one thread per run is safe, and faster than several threads per tree."""
    task = runs[0].backend.task
    if min(n_threads, len(runs)) == 1:
        return False
    if any(map(callable, [task.settings.loss, *task.metrics])):
        return False  # A custom loss or metric may not be thread-safe.
    # Threads that cooperate on one tree have about half the throughput of independent threads.
    return runs[0].tree_cost <= _MAX_SERIAL_TREE_COST and threads_per_tree <= 2 * len(runs)


def _choose_output_worker_count(run: BoostingRun, n_threads: int, threads_per_tree: int) -> int:
    """Return how many of a round's trees to grow concurrently, each on one thread."""
    if not run.backend.supports_output_workers or run.tree_cost > _MAX_SERIAL_TREE_COST:
        return 1
    if run.tree_cost * run.trees_per_round < _MIN_CONCURRENT_ROUND_COST:
        return 1
    n_workers = min(n_threads, run.trees_per_round)
    return n_workers if 2 * n_workers > threads_per_tree else 1


def _train_silently(run: BoostingRun, stop_event: threading.Event) -> None:
    """Train `run` on one thread without callbacks, until it finishes or `stop_event` is set."""
    if stop_event.is_set():
        return
    for _ in run.iterate_rounds(1, require_metrics=False):
        if stop_event.is_set():
            return
