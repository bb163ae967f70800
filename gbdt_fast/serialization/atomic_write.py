"""Atomic file replacement: write a temporary file, then rename it to the destination."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def write_bytes_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write `content` to `path`. If the write fails, an existing file is left unchanged."""
    with replace_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(content)


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the `with` block succeeds.

    A device or a pipe cannot be replaced, so the complete content is copied into it instead.
    """
    is_stream = path.exists() and not path.is_file() and not path.is_dir()
    if not is_stream:
        path = path.resolve()  # Replace the target of a symbolic link, not the link.
    # On Windows, a file that is moved out of a `mkdtemp` directory keeps its private ACL. The name
    # ends as the destination's does, since writers select the format by the suffixes.
    directory = Path(tempfile.gettempdir()) if is_stream else path.parent
    temporary_path = directory / f".gbdt-fast-{secrets.token_hex(8)}-{path.name[-32:]}"
    try:
        temporary_path.touch(0o600 if path.exists() else 0o666, exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            if is_stream:
                with path.open("wb") as stream:
                    shutil.copyfileobj(file, stream)
                return
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
