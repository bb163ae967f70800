"""Divides a Dask collection or a list of files into partitions with aligned metadata columns."""

import os
from typing import Any, NamedTuple

import dask
import dask.array
import dask.dataframe

from gbdt_fast.dataset.metadata_reader import is_column_reference, is_scalar_value
from gbdt_fast.errors import InputError
from gbdt_fast.io.files import TableFile, expand_paths


class PartitionInput(NamedTuple):
    """One partition's table or file path, and its metadata as column names, scalars or arrays."""

    data: Any
    metadata_arguments: dict[str, Any]
    is_validation: bool


def create_partition_inputs(
    data: Any, metadata_arguments: dict[str, Any], *, is_validation: bool = False
) -> list[Any]:
    """Return a `PartitionInput` for each file, or a delayed one for each partition of `data`."""
    shared_arguments = {}
    collections = {}
    for name, value in metadata_arguments.items():
        if value is None or is_column_reference(name, value) or is_scalar_value(name, value):
            shared_arguments[name] = value
        else:
            collections[name] = value
    if not dask.is_dask_collection(data):
        patterns = data if isinstance(data, list | tuple) else [data]
        if collections or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
            raise InputError(
                "on a cluster, the data must be a Dask DataFrame or array, or file paths with the "
                "target and the metadata columns given by name"
            )
        return [
            PartitionInput(
                TableFile(file.path.resolve(), file.partition_names),
                shared_arguments,
                is_validation,
            )
            for file in expand_paths(patterns)
        ]
    if isinstance(data, dask.dataframe.DataFrame) and collections:
        return _join_partitions(data, shared_arguments, collections, is_validation)
    return _zip_partitions(data, shared_arguments, collections, is_validation)


def _zip_partitions(
    data: Any, shared_arguments: dict[str, Any], collections: dict[str, Any], is_validation: bool
) -> list[Any]:
    """Pair each block of `data` with the block of the same index in each of `collections`."""
    data_blocks = _to_row_blocks(data, data)
    metadata_blocks = {
        name: _to_row_blocks(collection, data) for name, collection in collections.items()
    }
    for name, blocks in metadata_blocks.items():
        if len(blocks) != len(data_blocks):
            raise _create_alignment_error(name)

    def create_input(block: Any, **columns: Any) -> PartitionInput:
        return PartitionInput(block, shared_arguments | columns, is_validation)

    create_delayed_input = dask.delayed(create_input)
    return [
        create_delayed_input(
            block, **{name: blocks[index] for name, blocks in metadata_blocks.items()}
        )
        for index, block in enumerate(data_blocks)
    ]


def _join_partitions(
    frame: Any, shared_arguments: dict[str, Any], collections: dict[str, Any], is_validation: bool
) -> list[Any]:
    """Join `collections` to `frame` by index. Computed separately, their row orders may differ."""
    for name, collection in collections.items():
        if getattr(collection, "npartitions", None) != frame.npartitions:
            raise _create_alignment_error(name)
    # The NUL prefix avoids collisions with the frame's own column names.
    temporary_names = {name: f"\0{name}" for name in collections}
    series = {
        temporary_names[name]: (
            collection.squeeze() if isinstance(collection, dask.dataframe.DataFrame) else collection
        )
        for name, collection in collections.items()
    }

    def create_input(block: Any) -> PartitionInput:
        columns = {name: block[temporary] for name, temporary in temporary_names.items()}
        features = block.drop(columns=list(temporary_names.values()))
        return PartitionInput(features, shared_arguments | columns, is_validation)

    return list(map(dask.delayed(create_input), frame.assign(**series).to_delayed()))


def _create_alignment_error(name: str) -> InputError:
    return InputError(
        f"`{name}` must be a column name, or a Dask collection with the same partitions as the data"
    )


def _to_row_blocks(collection: Any, data: Any) -> list[Any]:
    """Return delayed blocks of whole rows. An array is rechunked to match `data` if possible."""
    if not dask.is_dask_collection(collection):
        return []
    if not isinstance(collection, dask.array.Array):
        return list(collection.to_delayed())
    has_same_length = isinstance(data, dask.array.Array) and collection.shape[0] == data.shape[0]
    row_chunks = data.chunks[0] if has_same_length else None
    chunks = {0: row_chunks, 1: -1} if collection.ndim == 2 else {0: row_chunks}
    return list(collection.rechunk(chunks).to_delayed().ravel())
