"""The container of a model file: a ZIP archive of one JSON document and little-endian arrays."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.serialization.integrity import check_integrity

DOCUMENT_NAME = "model.json"

_ZIP_SIGNATURE = b"PK"
_COMPRESSION_METHODS = frozenset({zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED})

# To reject decompression bombs, the uncompressed size is limited to a fixed allowance plus a
# multiple of the archive's size.
_UNCOMPRESSED_ALLOWANCE_BYTES = 1 << 25
_MAX_COMPRESSION_RATIO = 50


def pack_archive(document: Mapping[str, Any], arrays: Mapping[str, Array]) -> bytes:
    """Return the bytes of an archive. The same content always gives the same bytes."""
    members = {DOCUMENT_NAME: json.dumps(document).encode()}
    for name, array in arrays.items():
        members[name] = array.astype(array.dtype.newbyteorder("<")).tobytes()
    compressed = _write_zip(members, zipfile.ZIP_DEFLATED)
    if _is_within_size_limit(sum(map(len, members.values())), len(compressed)):
        return compressed
    # `ArchiveReader` would reject this compression ratio, so store the members uncompressed.
    return _write_zip(members, zipfile.ZIP_STORED)


def _write_zip(members: Mapping[str, bytes], compression_method: int) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression_method, compresslevel=1)
    return buffer.getvalue()


def _is_within_size_limit(uncompressed_bytes: int, archive_bytes: int) -> bool:
    limit = _UNCOMPRESSED_ALLOWANCE_BYTES + _MAX_COMPRESSION_RATIO * archive_bytes
    return uncompressed_bytes <= limit


class ArchiveReader:
    """Reads an archive. The declared sizes are checked before any member is decompressed."""

    def __init__(self, file: IO[bytes]) -> None:
        if file.read(len(_ZIP_SIGNATURE)) != _ZIP_SIGNATURE:
            raise InputError(
                "this is not a gbdt-fast model file; for a LightGBM or XGBoost model, use "
                "`import_model` or `gbdt-fast import`"
            )
        archive_bytes = file.seek(0, io.SEEK_END)
        self._zip_file = zipfile.ZipFile(file)
        members = self._zip_file.infolist()
        uncompressed_bytes = sum(member.file_size for member in members)
        check_integrity(
            _is_within_size_limit(uncompressed_bytes, archive_bytes),
            f"its declared uncompressed size of {uncompressed_bytes:,} bytes exceeds the limit "
            f"for an archive of {archive_bytes:,} bytes",
        )
        check_integrity(
            all(member.compress_type in _COMPRESSION_METHODS for member in members),
            "a member uses a compression method other than deflate",
        )
        self.document = json.loads(self._read_member(DOCUMENT_NAME))

    def read_array(self, name: str, dtype: Any, expected_length: int | None = None) -> Array:
        """Read a 1-D array, and check its length unless `expected_length` is None."""
        stored_dtype = np.dtype(dtype).newbyteorder("<")
        array = np.frombuffer(self._read_member(name), stored_dtype).astype(dtype)
        check_integrity(
            expected_length in (None, len(array)),
            f"array {name!r} has length {len(array)}; expected {expected_length}",
        )
        return array

    def _read_member(self, name: str) -> bytes:
        # Bound the read by the declared size, which is the size that was checked.
        with self._zip_file.open(name) as member:
            return member.read(self._zip_file.getinfo(name).file_size + 1)
