"""Cache parsed batches between the passes over a table."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator

from gbdt_fast.io.column_values import Batch

MAX_CACHE_BYTES = 1 << 30
"""If a file's parsed batches exceed this size, the file is parsed again on each pass."""

_MAX_MEMORY_BYTES = 1 << 25
"""A file's cache moves from memory to disk at this size."""


class BatchCache:
    """Stores a file's batches in a private temporary file, and other batches by reference."""

    def __init__(self, is_file: bool) -> None:
        self.is_complete = True
        """False once the cache has overflowed or failed, after which it must not be read."""
        self._batches: list[Batch] = []
        self._n_pickled_batches = 0
        self._file = None
        if is_file:
            self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def add_batch(self, batch: Batch) -> None:
        """Append a batch. A write error, such as a full disk, only disables the cache."""
        if self._file is None:
            self._batches.append(batch)
        elif self.is_complete:
            try:
                pickle.dump(batch, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
                self._n_pickled_batches += 1
                self.is_complete = self._file.tell() <= MAX_CACHE_BYTES
            except OSError:
                self.is_complete = False

    def __iter__(self) -> Iterator[Batch]:
        yield from self._batches
        if self._file is not None:
            self._file.seek(0)
            for _ in range(self._n_pickled_batches):
                yield pickle.load(self._file)
