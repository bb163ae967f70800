import os
import signal
import subprocess
import sys
import textwrap

import pytest

import gbdt_fast as gf
from gbdt_fast.serialization.atomic_write import replace_atomically
from tests.tables import get_model_bytes, make_customers, run_python


@pytest.fixture
def original_content(tmp_path):
    """Save a model as `model.gbdt` in `tmp_path`, and return the file's bytes."""
    model = gf.train(make_customers(4000), "spend", n_estimators=3, intervals=True)
    return get_model_bytes(model, tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="requires SIGKILL")
def test_kill_during_save_preserves_existing_file(original_content, tmp_path):
    code = """
        import os, pathlib, signal, gbdt_fast as gf

        def write_half_and_exit(path, content, write_bytes=pathlib.Path.write_bytes):
            write_bytes(path, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

        pathlib.Path.write_bytes = write_half_and_exit
        gf.load("model.gbdt").save("model.gbdt")
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    process = subprocess.run(command, cwd=tmp_path, check=False)
    assert process.returncode == -signal.SIGKILL
    assert (tmp_path / "model.gbdt").read_bytes() == original_content


@pytest.mark.skipif(sys.platform == "win32", reason="requires RLIMIT_FSIZE")
def test_write_error_during_save_preserves_existing_file(original_content, tmp_path):
    code = """
        import resource, gbdt_fast as gf
        model = gf.load("model.gbdt")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            model.save("model.gbdt")
        except OSError as error:
            print(error)
    """
    assert "too large" in run_python(code, tmp_path)
    assert os.listdir(tmp_path) == ["model.gbdt"]
    assert (tmp_path / "model.gbdt").read_bytes() == original_content


@pytest.mark.parametrize("name", ["out.tsv.gz", "x" * 250 + ".pq"], ids=["short", "long"])
def test_temporary_file_is_beside_destination_with_default_permissions(tmp_path, name):
    (tmp_path / "reference").touch()
    with replace_atomically(path := tmp_path.resolve() / name) as temporary_path:
        assert temporary_path.parent == path.parent
        assert temporary_path.suffixes == path.suffixes
    assert sorted(os.listdir(tmp_path)) == sorted([name, "reference"])
    assert path.stat().st_mode == (tmp_path / "reference").stat().st_mode
