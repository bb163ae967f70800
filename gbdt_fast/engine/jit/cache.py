"""The on-disk cache of machine code: locally compiled kernels, and a wheel's portable kernels.

There is one file per kernel, signature and CPU target, so concurrent processes never update a
shared index. A file starts with a checksum of its payload, the kernel sources and the compiler
versions. A stale or corrupt file fails the checksum and counts as a cache miss, before any of its
payload is deserialized.
"""

import contextlib
import hashlib
import importlib.machinery
import importlib.resources
import os
import platform
import tempfile
import uuid
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding
import numba
from numba.misc.appdirs import user_cache_dir

from gbdt_fast.engine.jit.cpu_targets import PORTABLE_TARGETS, CpuTarget, find_compatible_targets

PORTABLE_DIRECTORY = Path(__file__).with_name("portable")
"""The precompiled kernels. It exists only in a wheel that was built with them."""
REQUIREMENTS_FILE_NAME = "compatibility.txt"
"""The file in `PORTABLE_DIRECTORY` that holds `describe_requirements()` from the wheel's build."""

_ENGINE_DIRECTORY = Path(__file__).parents[1]
_PACKAGE_DIRECTORY = _ENGINE_DIRECTORY.parent
_JIT_PACKAGE_NAME = __name__.rpartition(".")[0]
_CHECKSUM_BYTES = hashlib.sha256().digest_size

portable_kernels_enabled = True
"""`gbdt-fast warmup` sets this to False, to force compilation for the host CPU."""


class CacheKey(NamedTuple):
    """Identifies the machine code of one kernel, for one signature and CPU target."""

    module: str
    function: str
    signature: str
    target: CpuTarget


def read_kernel(key: CacheKey) -> bytes | None:
    """Return the payload cached for `key`, else that of the fastest portable kernel, else None."""
    candidates = [(directory, key) for directory in _list_cache_directories()]
    if portable_kernels_enabled:
        for target in find_compatible_targets(key.target):
            candidates.append((PORTABLE_DIRECTORY, key._replace(target=target)))
    for directory, candidate_key in candidates:
        file_name = _make_file_name(candidate_key)
        with contextlib.suppress(OSError):
            content = (directory / file_name).read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _compute_checksum(file_name, payload):
                return payload
    return None


def write_kernel(key: CacheKey, payload: bytes, directory: Path | None) -> None:
    """Write a kernel atomically. Do nothing if `directory` is None or the write fails."""
    if directory is None:
        return
    file_name = _make_file_name(key)
    temporary_path = directory / f"{uuid.uuid4().hex}.tmp"
    try:
        temporary_path.write_bytes(_compute_checksum(file_name, payload) + payload)
        temporary_path.replace(directory / file_name)
    except OSError:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def find_writable_directory() -> Path | None:
    """Return the first writable cache directory, creating it if necessary, or None."""
    for directory in _list_cache_directories():
        with contextlib.suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return directory
    return None


def describe_requirements() -> str:
    """Describe the versions and CPU that portable kernels built in this environment require."""
    return (
        f"Numba {numba.__version__}, llvmlite {llvmlite.__version__} "
        f"and a CPU that supports the {PORTABLE_TARGETS[-1].name} target"
    )


def find_unmet_requirements(target: CpuTarget) -> str | None:
    """Return the installed portable kernels' requirements, if this environment fails them."""
    if not portable_kernels_enabled:
        return None
    try:
        requirements = (PORTABLE_DIRECTORY / REQUIREMENTS_FILE_NAME).read_text("ascii", "replace")
    except OSError:
        return None
    are_met = requirements == describe_requirements() and find_compatible_targets(target)
    return None if are_met else requirements


def read_kernel_sources() -> Iterator[tuple[Path, bytes]]:
    """Yield the path and content of each source file that can affect a kernel's machine code.

    A kernel embeds its callees and the constants that they read. So these are all files of the
    engine, and any other file that refers to this package or to Numba.
    """
    package_names = _JIT_PACKAGE_NAME.encode(), numba.__name__.encode()
    package = importlib.resources.files(_PACKAGE_DIRECTORY.name)  # It may be inside a ZIP file.
    for path, source in _read_python_files(package, _PACKAGE_DIRECTORY):
        if path.is_relative_to(_ENGINE_DIRECTORY) or any(name in source for name in package_names):
            yield path, source


def _read_python_files(directory: Traversable, path: Path) -> Iterator[tuple[Path, bytes]]:
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            with contextlib.suppress(OSError):  # An editor's lock file can be a dangling symlink.
                yield path / entry.name, entry.read_bytes()
        elif entry.is_dir() and entry.name not in ("__pycache__", PORTABLE_DIRECTORY.name):
            yield from _read_python_files(entry, path / entry.name)


def _list_cache_directories() -> list[Path]:
    """List the directories for locally compiled kernels, in order of preference."""
    # Other installations may use the same parent directories.
    subdirectory = f"gbdt_fast-{_hash_text(str(_PACKAGE_DIRECTORY))}"
    if numba.config.CACHE_DIR:
        preferred = Path(numba.config.CACHE_DIR, subdirectory)
    else:
        preferred = _PACKAGE_DIRECTORY / "__pycache__"
    return [preferred, Path(user_cache_dir("numba", appauthor=False), subdirectory)]


def _make_file_name(key: CacheKey) -> str:
    """Derive a file name from everything that can differ between users of one cache directory."""
    config = numba.config
    python_abi = importlib.machinery.EXTENSION_SUFFIXES[0], platform.machine()
    switches = config.BOUNDSCHECK, config.DEBUGINFO_DEFAULT, config.LOOP_VECTORIZE
    compiler_flags = repr(config.OPT), config.SLP_VECTORIZE, *map(bool, switches)
    return f"{key.function}-{_hash_text(repr((key, python_abi, compiler_flags)))}.kernel"


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:20]


def _compute_checksum(file_name: str, payload: bytes) -> bytes:
    versions = numba.__version__, llvmlite.__version__, llvmlite.binding.llvm_version_info
    return hashlib.sha256(repr((file_name, versions, _SOURCES_HASH)).encode() + payload).digest()


def _hash_kernel_sources() -> str:
    digest = hashlib.sha256()
    for _, source in read_kernel_sources():
        digest.update(source)
    return digest.hexdigest()


# Computed at import, so that a process that outlives a package upgrade does not cache its old code
# under the hash of the new sources.
_SOURCES_HASH = _hash_kernel_sources()
