"""The client side of a cluster: partition placement, remote calls and detection of lost workers."""

import collections
import concurrent.futures
import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, Concatenate

import cloudpickle
import distributed

from gbdt_fast.dask.inputs import PartitionInput
from gbdt_fast.dask.worker import (
    Command,
    ReceiverSelector,
    WorkerActor,
    select_partition,
    select_training_shard,
    select_validation_shard,
)
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import ClusterError, InputError

_POLL_INTERVAL_SECONDS = 0.5
"""How often a pending call checks whether a worker was lost."""
_FIRST_WORKER_TIMEOUT_SECONDS = 300


class Cluster:
    """Connects to one `WorkerActor` on each worker that holds partitions."""

    def __init__(self, client: Any, inputs: Sequence[Any]) -> None:
        """Place `inputs`, each a `PartitionInput` or a delayed one, and start the actors."""
        self._client = client
        self._queued_commands: list[Command] = []
        self.n_round_trips = 0
        self.bytes_received = 0
        self.partitions = RemoteGroup(self, select_partition)
        self.training_shards = RemoteGroup(self, select_training_shard)
        self.validation_shards = RemoteGroup(self, select_validation_shard)
        self._inputs_by_worker = _assign_partitions_to_workers(client, inputs)
        thread_counts = client.nthreads()
        self._actor_futures = [
            client.submit(
                WorkerActor,
                worker_inputs,
                thread_counts[worker],
                actor=True,
                workers=[worker],
                pure=False,
            )
            for worker, worker_inputs in self._inputs_by_worker.items()
        ]
        self._actors = [self._wait_for_result(future) for future in self._actor_futures]

    def enqueue_command(self, command: Command) -> None:
        """Defer `command` to the next `flush_commands`."""
        self._queued_commands.append(command)

    def flush_commands[Result](
        self, execute: Callable[[WorkerActor, Sequence[Command]], Result]
    ) -> list[Result]:
        """Send the queued commands in one round trip. Return each worker's result of `execute`."""
        commands, self._queued_commands = self._queued_commands, []
        return self.call_workers(functools.partial(_call_with_commands, execute, commands))

    def call_workers[Result](self, handler: Callable[[WorkerActor], Result]) -> list[Result]:
        """Call `handler` on every actor concurrently, and wait for all the results."""
        self.n_round_trips += 1
        # Dask would traverse and rebuild tuples, so the request is opaque bytes. A custom loss may
        # be a closure, which needs cloudpickle.
        request = cloudpickle.dumps(handler)
        futures = [actor.handle_request(request) for actor in self._actors]
        responses = [self._wait_for_result(future) for future in futures]
        self.bytes_received += sum(map(len, responses))
        return list(map(pickle.loads, responses))

    def close(self) -> None:
        """Release the actors and their memory."""
        self._actors.clear()
        with contextlib.suppress(Exception):  # The scheduler may be unreachable.
            self._client.cancel(self._actor_futures)

    def _wait_for_result(self, future: Any) -> Any:
        while True:
            try:
                return future.result(timeout=_POLL_INTERVAL_SECONDS)
            except TimeoutError:
                self._check_workers()
            except InputError:
                raise
            except Exception as error:
                self._check_workers()
                if isinstance(error, distributed.comm.CommClosedError | ConnectionError):
                    raise ClusterError(f"the connection to a worker was lost: {error}") from error
                raise

    def _check_workers(self) -> None:
        """Raise `ClusterError` if a worker that holds partitions has left the cluster."""
        lost_workers = set(self._inputs_by_worker) - set(self._client.nthreads())
        if lost_workers:
            raise ClusterError(f"the worker {min(lost_workers)} was lost, with its partitions")


def _call_with_commands[Result](
    execute: Callable[[WorkerActor, Sequence[Command]], Result],
    commands: Sequence[Command],
    actor: WorkerActor,
) -> Result:
    return execute(actor, commands)


class RemoteGroup[Receiver]:
    """Makes type-checked calls of a method on the `Receiver` of each partition that has one."""

    def __init__(self, cluster: Cluster, select_receiver: ReceiverSelector[Receiver]) -> None:
        self._cluster = cluster
        self._select_receiver = select_receiver

    def enqueue_call[**P](
        self, method: Callable[Concatenate[Receiver, P], Any], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Defer a call to the next round trip, and discard its result."""
        self._cluster.enqueue_command(Command(self._select_receiver, method, args, kwargs))

    def gather_results[**P, Result](
        self,
        method: Callable[Concatenate[Receiver, P], Result | None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[Result]:
        """Return the results other than None, in partition order so that sums are reproducible."""
        self.enqueue_call(method, *args, **kwargs)
        results = {}
        for worker_results in self._cluster.flush_commands(WorkerActor.execute_commands):
            results.update(worker_results)
        return [results[index] for index in sorted(results)]

    def sum_results[**P](
        self, method: Callable[Concatenate[Receiver, P], Array], *args: P.args, **kwargs: P.kwargs
    ) -> Array:
        """Return the sum of the results. They must be integers, so that order does not matter."""
        self.enqueue_call(method, *args, **kwargs)
        worker_sums = self._cluster.flush_commands(WorkerActor.execute_and_sum)
        first_sum, *other_sums = (total for total in worker_sums if total is not None)
        return sum(other_sums, first_sum)


def _assign_partitions_to_workers(client: Any, inputs: Sequence[Any]) -> dict[str, dict[int, Any]]:
    """Return each worker's inputs by partition index.

    A computed partition stays on a worker that holds it. A file goes to the least loaded worker.
    """
    _wait_for_first_worker(client)
    futures = _compute_delayed_inputs(client, inputs)
    workers = sorted(client.nthreads())
    workers_by_key = client.who_has(list(futures.values()))
    inputs_by_worker: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for index, partition_input in enumerate(inputs):
        candidates = workers_by_key[futures[index].key] if index in futures else workers
        worker = min(candidates, key=lambda candidate: len(inputs_by_worker.get(candidate, ())))
        inputs_by_worker[worker][index] = futures.get(index, partition_input)
    return inputs_by_worker


def _wait_for_first_worker(client: Any) -> None:
    # An adaptive cluster starts a worker only once a task is pending.
    try:
        client.submit(int, pure=False).result(timeout=_FIRST_WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise InputError(
            f"the cluster had no workers within the timeout of {_FIRST_WORKER_TIMEOUT_SECONDS} s"
        ) from None


def _compute_delayed_inputs(client: Any, inputs: Sequence[Any]) -> dict[int, Any]:
    """Compute the delayed inputs on the workers, and return their futures by partition index."""
    delayed_inputs = {
        index: partition_input
        for index, partition_input in enumerate(inputs)
        if not isinstance(partition_input, PartitionInput)
    }
    futures = client.compute(list(delayed_inputs.values()))
    with contextlib.suppress(concurrent.futures.CancelledError):
        distributed.wait(futures)
    for future in futures:
        if future.status == "cancelled":
            raise InputError(
                "Dask could not compute the partitions; pass the target and the metadata columns "
                "as column names or as Dask Series"
            )
        if future.status != "finished":
            future.result()  # Raises the task's exception.
    return dict(zip(delayed_inputs, futures, strict=True))
