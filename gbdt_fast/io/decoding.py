"""Decompress a file and transcode its text to blocks of complete UTF-8 lines."""

import codecs
import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from gbdt_fast.errors import InputError

_MAX_LINE_BYTES = 1 << 26
"""Longer lines are an error, which bounds the memory spent on a file without line breaks."""

_MAX_READAHEAD_BYTES = 1 << 16
"""A chunk is extended by up to this much to reach the end of a line."""

_NUL_SEARCH_BYTES = 1 << 16
"""The prefix of a chunk that is tested for being UTF-16 or UTF-32."""

_UNAMBIGUOUS_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
"""Encodings that are identified by validity or by a byte order mark, and need no warning."""

_WESTERN_ENCODINGS = (*_UNAMBIGUOUS_ENCODINGS, "utf-16-le", "utf-16-be", "cp1252")
_ALL_ENCODINGS = (*_WESTERN_ENCODINGS, "cp1251", "cp932", "gb18030", "cp949")

_CONSECUTIVE_HIGH_BYTES = re.compile(rb"[\x80-\xff]{2}")
"""Cyrillic and CJK text has these. Without them, chardet can mistake an accent for Cyrillic."""

_WIDE_OR_BINARY = re.compile(rb"[\r\n]\0|[\x01-\x08]")
"""A line break in UTF-16 or UTF-32, or a control character that text does not have."""

_CELL_SEPARATOR = re.compile(rb'[,;\t\r\n"\0]')

_CR_LINE_ENDING = re.compile(rb'(?:"[^"]*"|[^\r\n])*+\r(?!\r*\n)')
"""Matches text whose first unquoted line ending is a carriage return without a line feed."""


class InputFile:
    """A file on disk, or the in-memory `content` of a stream or sheet. Either may be compressed."""

    def __init__(self, path: Path, encoding: str | None, content: bytes | None = None) -> None:
        self.path = path
        self.content = content
        self.is_compressed = False
        """It is set by `open`."""
        self.partitions: dict[str, str | None] = {}
        """The constant columns that the file's Hive directories add."""
        self.warnings: list[str] = []
        self._encoding = encoding

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes. Errors raised while reading them become `InputError`."""
        try:
            raw: Any = io.FileIO(self.path) if self.content is None else io.BytesIO(self.content)
            raw.name = ""  # xopen trusts a suffix, but pandas' `a.parquet.gz` is not a gzip file.
            with io.BufferedReader(raw) as source, xopen(source, "rb", threads=0) as stream:
                self.is_compressed = stream is not source
                yield stream
        except UnicodeError as error:
            raise InputError(
                f"cannot decode {self.path} as {self._encoding} ({error}); "
                "set `encoding` to the file's encoding"
            ) from None
        except InputError:
            raise
        except Exception as error:  # Each decompressor has its own exception types.
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read {self.path}: {reason}") from None

    def read_bytes(self, max_bytes: int = -1) -> bytes:
        """Return the first `max_bytes` decompressed bytes, or all of them by default."""
        with self.open() as stream:
            return stream.read(max_bytes)

    def iter_blocks(self, block_bytes: int) -> Iterator[bytes]:
        """Yield UTF-8 blocks of about `block_bytes`, each ending with a line feed."""
        partial_line = b""
        has_cr_line_endings = False
        for index, chunk in enumerate(self._iter_utf8_chunks(block_bytes)):
            if index == 0:
                chunk = chunk.removeprefix(codecs.BOM_UTF8)
                has_cr_line_endings = bool(_CR_LINE_ENDING.match(chunk))
            if has_cr_line_endings:
                chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if end := chunk.rfind(b"\n") + 1:
                yield partial_line + chunk[:end]
                partial_line = b""
            partial_line += chunk[end:]
            if len(partial_line) > _MAX_LINE_BYTES:
                raise InputError(f"{self.path}: a line is longer than {_MAX_LINE_BYTES >> 20} MiB")
        if partial_line:
            yield partial_line + b"\n"

    def _iter_utf8_chunks(self, chunk_bytes: int) -> Iterator[bytes]:
        """Yield the file as UTF-8. Leading chunks of plain ASCII need no encoding."""
        decoder = None
        with self.open() as stream:
            while chunk := stream.read(chunk_bytes) + stream.readline(_MAX_READAHEAD_BYTES):
                is_last = len(chunk) < chunk_bytes
                if self._encoding or not chunk.isascii() or _is_wide_or_binary(chunk):
                    self._encoding = self._encoding or self._detect_encoding(chunk)
                    decoder = decoder or codecs.getincrementaldecoder(self._encoding)()
                    text = decoder.decode(chunk)
                    if self._encoding != "utf-8":
                        chunk = text.encode()
                yield chunk + b"\n" if is_last and not chunk.endswith(b"\n") else chunk
            if decoder:
                decoder.decode(b"", final=True)

    def _detect_encoding(self, chunk: bytes) -> str:
        import chardet  # Deferred, so that ASCII files do not pay for the import.

        sample = _sample_non_ascii_cells(chunk)
        is_western = not _CONSECUTIVE_HIGH_BYTES.search(sample)
        encoding = chardet.detect(
            sample,
            max_bytes=len(sample),
            include_encodings=_WESTERN_ENCODINGS if is_western else _ALL_ENCODINGS,
            compat_names=False,
        )["encoding"]
        if encoding is None:
            raise InputError(
                f"{self.path} is not text in a known encoding; save it as CSV, or set `encoding`"
            )
        if encoding not in _UNAMBIGUOUS_ENCODINGS:
            self.warnings.append(
                f"{self.path.name} is not UTF-8 and was decoded as {encoding}; set `encoding` if "
                "that is wrong"
            )
        return encoding


def _sample_non_ascii_cells(chunk: bytes) -> bytes:
    """Return the distinct non-ASCII cells, since numbers would dominate chardet's statistics."""
    if _is_wide_or_binary(chunk):  # UTF-16 and UTF-32 cannot be split at single bytes.
        return chunk
    cells = itertools.filterfalse(bytes.isascii, _CELL_SEPARATOR.split(chunk))
    return b" ".join(dict.fromkeys(cells))


def _is_wide_or_binary(chunk: bytes) -> bool:
    """Tell UTF-16, UTF-32 and binary data from 8-bit text that has NUL bytes in some cells."""
    head = chunk[:_NUL_SEARCH_BYTES]
    return b"\0" in head and 2 * len(_WIDE_OR_BINARY.findall(head)) >= head.count(b"\n")
