"""The Dask actor that holds a worker's partitions, and the commands that it executes."""

import functools
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.dask.inputs import PartitionInput
from gbdt_fast.dask.partition import Partition, TrainingShard, ValidationShard
from gbdt_fast.dataset.column_profiler import ColumnProfiler
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError

type ReceiverSelector[Receiver] = Callable[[Partition], Receiver | None]
"""Returns the object of a partition that a command is called on, or None to skip the partition."""


def select_partition(partition: Partition) -> Partition | None:
    return None if partition.is_empty else partition


def select_training_shard(partition: Partition) -> TrainingShard | None:
    return partition.training_shard


def select_validation_shard(partition: Partition) -> ValidationShard | None:
    return partition.validation_shard


class Command(NamedTuple):
    """A method call to make in each partition. Both functions are pickled by reference."""

    select_receiver: ReceiverSelector[Any]
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def execute(self, partition: Partition) -> Any:
        """Return the method's result, or None if the partition has no receiver."""
        receiver = self.select_receiver(partition)
        return None if receiver is None else self.method(receiver, *self.args, **self.kwargs)


class WorkerActor:
    """Holds the partitions of one worker, by partition index."""

    def __init__(self, inputs: Mapping[int, PartitionInput], n_threads: int) -> None:
        self._partitions = {
            index: Partition(index, partition_input, n_threads)
            for index, partition_input in inputs.items()
        }

    def handle_request(self, request: bytes) -> bytes:
        """Call the pickled function in `request` with this actor, and pickle its result."""
        handler = pickle.loads(request)
        return pickle.dumps(handler(self))

    def execute_commands(self, commands: Sequence[Command]) -> dict[int, Any]:
        """Execute `commands` in each partition. Return the last one's results that are not None."""
        results = {}
        for index, partition in self._partitions.items():
            result = None
            try:
                for command in commands:
                    result = command.execute(partition)
            except InputError as error:
                raise InputError(f"in partition {index}, {error}") from None
            if result is not None:
                results[index] = result
        return results

    def execute_and_sum(self, commands: Sequence[Command]) -> Array | None:
        """Like `execute_commands`, for integer arrays. Only their sum is sent to the client."""
        results = self.execute_commands(commands).values()
        return functools.reduce(np.add, results) if results else None

    def pop_merged_profiler(self) -> ColumnProfiler | None:
        """Return and release the merged column profilers of this worker's partitions."""
        return merge_profilers(partition.pop_profiler() for partition in self._partitions.values())


def merge_profilers(profilers: Iterable[ColumnProfiler | None]) -> ColumnProfiler | None:
    """Merge the profilers that are not None into the first of them, and return it."""
    merged = None
    for profiler in profilers:
        if merged is None:
            merged = profiler
        elif profiler is not None:
            merged.merge(profiler)
    return merged
