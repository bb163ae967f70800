import pytest
from xopen import xopen

import gbdt_fast as gf
from gbdt_fast.io import delimited


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes, compressed according to the file's suffix."""

    def write_content(content, name="table.csv"):
        with xopen(tmp_path / name, "wb", threads=0) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


@pytest.fixture
def read_content(write_file):
    """Return a function that writes content to a file and reads it with `read_table`."""
    return lambda content, name="table.csv", **settings: gf.read_table(
        write_file(content, name), **settings
    )


@pytest.fixture(params=["one block", "many blocks"])
def _block_size(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(delimited, "BLOCK_BYTES", 2000)
        monkeypatch.setattr(delimited, "BLOCK_BYTES_PER_COLUMN", 1)
