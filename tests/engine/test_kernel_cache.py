"""The kernel cache, portable kernels and background compilation.

Most tests run in subprocesses, on a minimal copy of the package that has only the JIT
infrastructure and one small kernel.
"""

import gc
import importlib
import os
import pkgutil
import shutil
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest

import gbdt_fast as gf
from gbdt_fast.engine.grower import tree_grower
from gbdt_fast.engine.jit import cache
from gbdt_fast.engine.jit.cpu_targets import PORTABLE_TARGETS, find_compatible_targets
from gbdt_fast.engine.jit.dispatchers import EntryPointDispatcher, HelperDispatcher
from gbdt_fast.engine.parallel import scheduler
from tests.tables import make_regression_data, run_python

BASELINE_TARGET = PORTABLE_TARGETS[-1]
BASELINE_ENVIRONMENT = {
    "NUMBA_CPU_NAME": BASELINE_TARGET.name,
    "NUMBA_CPU_FEATURES": BASELINE_TARGET.features,
}
requires_portable_target = pytest.mark.skipif(
    not find_compatible_targets(BASELINE_TARGET), reason="this CPU cannot run portable kernels"
)
requires_x86 = pytest.mark.skipif(
    not BASELINE_TARGET.features, reason="the baseline target requires no CPU features"
)

CONSTANTS_SOURCE = "OFFSET = 64\n"
HELPER_SOURCE = """
    from gbdt_fast.engine.constants import OFFSET
    from gbdt_fast.engine.jit.compiler import inline

    @inline
    def get_increment():
        return OFFSET - 63
"""
ENTRY_POINT_SOURCE = """
    from gbdt_fast.engine.jit.compiler import entry_point
    from gbdt_fast.helper import get_increment

    @entry_point
    def compute_result(x):
        return x + get_increment()
"""
TASK_SOURCE = """
    import numpy as np
    from gbdt_fast.engine import background_compilation
    from gbdt_fast.engine.jit.compiler import task
    from gbdt_fast.engine.parallel.scheduler import run_tasks

    @task
    def double_value(values, index, _worker):
        values[index] *= 2

    def compute_result(x):
        run_tasks(double_value, values := np.array([x, x]), n_tasks=2, n_threads=2)
        return values[1]
"""
BACKGROUND_TASK_SOURCE = f"""{TASK_SOURCE}
    background_compilation.register_task(
        double_value, lambda: np.zeros(1, np.int64), trigger_modules=("gbdt_fast.engine",)
    )
    background_compilation.resolve_thread_count = lambda _: 2
"""


@pytest.fixture
def package(tmp_path):
    """Create the minimal package, with a kernel whose helper and constant are in other files."""
    directory = tmp_path / "gbdt_fast"
    engine_directory = Path(gf.__file__).parent / "engine"
    ignore_compiled = shutil.ignore_patterns("__pycache__", cache.PORTABLE_DIRECTORY.name)
    for name in ("jit", "parallel"):
        shutil.copytree(
            engine_directory / name, directory / "engine" / name, ignore=ignore_compiled
        )
    for name in ("arrays.py", "background_compilation.py"):
        shutil.copy(engine_directory / name, directory / "engine")
    (directory / "__init__.py").touch()
    write_source(directory / "engine" / "constants.py", CONSTANTS_SOURCE)
    write_source(directory / "helper.py", HELPER_SOURCE)
    write_source(directory / "caller.py", ENTRY_POINT_SOURCE)
    return directory


def write_source(path, source):
    path.write_text(textwrap.dedent(source))


def replace_in_file(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def run_with_package(package, code, **environment):
    """Run `code` in a subprocess that imports `package`, and return its output."""
    defaults = {"NUMBA_CACHE_DIR": str(package.parent / "cache")}
    return run_python(code, package.parent, **defaults | environment)


def call_kernel(package, argument=1, setup="pass", **environment):
    """Return `compute_result(argument)` as a string, and whether any kernel was compiled."""
    code = (
        f"{setup}; from gbdt_fast.caller import compute_result; print(compute_result({argument}))"
    )
    output = run_with_package(package, code, **environment)
    return output.split()[0], "compiling" in output


def build_portable_kernels(package):
    """Install the kernels for integer arguments as a wheel does, and return their directory."""
    directory = package / "engine" / "jit" / cache.PORTABLE_DIRECTORY.name
    call_kernel(package, **BASELINE_ENVIRONMENT)
    next((package.parent / "cache").iterdir()).rename(directory)
    (directory / cache.REQUIREMENTS_FILE_NAME).write_text(cache.describe_requirements())
    return directory


def truncate_content(content):
    return content[:30]


def flip_one_bit(content):
    return content.replace(b"compute_result", b"compute_resulu", 1)


@pytest.mark.parametrize(
    ("file_name", "old", "new"), [("helper.py", "63", "24"), ("engine/constants.py", "64", "103")]
)
def test_cache_is_reused_until_a_helper_or_constant_changes(package, file_name, old, new):
    assert call_kernel(package) == ("2", True)
    assert call_kernel(package) == ("2", False)
    replace_in_file(package / file_name, old, new)
    assert call_kernel(package) == ("41", True)
    assert len(list(package.parent.rglob("*.kernel"))) == 1


def test_source_hash_covers_every_file_that_defines_a_kernel():
    for module in pkgutil.walk_packages(gf.__path__, f"{gf.__name__}."):
        if not module.name.endswith(".__main__"):
            importlib.import_module(module.name)
    kernel_files = {
        Path(dispatcher.py_func.__code__.co_filename)
        for dispatcher in gc.get_objects()
        if type(dispatcher) in (EntryPointDispatcher, HelperDispatcher)
    }
    hashed_files = {path for path, _ in cache.read_kernel_sources()}
    assert any("engine" not in path.parts for path in kernel_files)
    assert kernel_files <= hashed_files


def test_upgrading_a_zipped_package_recompiles_its_kernels(package):
    archive = package.parent / "release"
    setup = f"import sys; sys.path.insert(0, {f'{archive}.zip'!r})"
    for offset, expected in ((64, "2"), (65, "3")):
        write_source(package / "engine" / "constants.py", f"OFFSET = {offset}\n")
        shutil.make_archive(archive, "zip", package.parent, package.name)
        assert call_kernel(package, setup=setup) == (expected, True)


def test_parallel_kernel_leaves_the_start_method_unset(package):
    write_source(package / "caller.py", TASK_SOURCE)
    code = """
        import multiprocessing
        from gbdt_fast.caller import compute_result

        compute_result(1)
        print("start method:", multiprocessing.get_start_method(allow_none=True))
    """
    assert "start method: None" in run_with_package(package, code)


@pytest.mark.parametrize("corrupt", [truncate_content, flip_one_bit])
def test_corrupt_kernel_is_recompiled(package, corrupt):
    call_kernel(package)
    (path,) = package.parent.rglob("*.kernel")
    path.write_bytes(corrupt(path.read_bytes()))
    assert call_kernel(package) == ("2", True)
    assert call_kernel(package) == ("2", False)


@pytest.mark.skipif(sys.platform == "win32", reason="cannot redirect the user's cache directory")
def test_kernel_runs_without_a_writable_cache_directory(package):
    # A regular file in the path blocks every cache directory, even for the superuser.
    blocking_file = package.parent / "cache"
    blocking_file.touch()
    environment = {"HOME": str(blocking_file), "XDG_CACHE_HOME": str(blocking_file)}
    assert call_kernel(package, **environment) == ("2", True)


def test_warmup_fails_without_a_writable_cache_directory(run_cli, monkeypatch):
    monkeypatch.setattr(cache, "find_writable_directory", lambda: None)
    assert "set NUMBA_CACHE_DIR" in run_cli("warmup", code=1)


@pytest.mark.parametrize("directory_name", ["", "cache"])
def test_read_only_cache_is_used(package, directory_name):
    cache_directory = str(package.parent / directory_name) if directory_name else ""
    assert call_kernel(package, NUMBA_CACHE_DIR=cache_directory) == ("2", True)
    # The superuser ignores permissions, so mock a failure of the write probe.
    (package / "__init__.py").write_text(
        "import tempfile, unittest.mock\n"
        "tempfile.TemporaryFile = unittest.mock.Mock(side_effect=PermissionError)\n"
    )
    assert call_kernel(package, NUMBA_CACHE_DIR=cache_directory) == ("2", False)


def test_concurrent_processes_share_a_cache(package):
    for _ in range(2):
        with ThreadPoolExecutor() as pool:
            results = [result for result, _ in pool.map(call_kernel, [package] * 3, [1, 0.5, 1])]
        assert results == ["2", "1.5", "2"]


def test_task_compiled_after_the_driver_was_cached_loads_in_a_new_process(package):
    write_source(package / "caller.py", TASK_SOURCE)
    results = [call_kernel(package, argument) for argument in (1, 0.25, 0.25)]
    assert results == [("2", True), ("0.5", True), ("0.5", False)]


@requires_portable_target
def test_portable_and_locally_compiled_kernels_work_together(package):
    write_source(package / "caller.py", TASK_SOURCE)
    build_portable_kernels(package)
    assert call_kernel(package) == ("2", False)
    assert call_kernel(package, NUMBA_CPU_NAME=BASELINE_TARGET.name) == ("2", False)
    call_with_both_types = "from gbdt_fast.caller import compute_result; x = compute_result(1)"
    code = f"{call_with_both_types}; print(x + compute_result(0.25))"
    output = run_with_package(package, code)
    assert output.split()[0] == "2.5"
    assert "compiling" in output
    local_kernels = {path.name.partition("-")[0] for path in package.parent.glob("cache/*/*")}
    assert local_kernels == {"double_value", "_launch_job"}  # The driver is the portable one.


@requires_portable_target
def test_host_kernels_take_precedence_over_portable_kernels(package):
    portable_directory = build_portable_kernels(package)
    setup = "from gbdt_fast.engine.jit import cache; cache.portable_kernels_enabled = False"
    assert call_kernel(package, setup=setup) == ("2", True)
    code = """
        import sys
        sys.addaudithook(lambda event, args: event == "open" and print(args[0]))
        from gbdt_fast.caller import compute_result
        compute_result(1)
    """
    opened_paths = run_with_package(package, code).splitlines()
    (kernel_path,) = (Path(path) for path in opened_paths if ".kernel" in path)
    assert kernel_path.exists()
    assert kernel_path.parent.name != portable_directory.name


MOCK_HOST_WITHOUT_AVX2 = (
    "import llvmlite.binding as llvm; features = llvm.get_host_cpu_features(); "
    "features['avx2'] = False; llvm.get_host_cpu_features = lambda: features"
)
MOCK_NUMBA_VERSION = "import numba; numba.__version__ += '.1'"
MISMATCHES = {
    "Numba version": {"setup": MOCK_NUMBA_VERSION},
    "llvmlite version": {"setup": "import llvmlite; llvmlite.__version__ += '.1'"},
    "Python ABI": {
        "setup": "from importlib import machinery; machinery.EXTENSION_SUFFIXES = ['.other.so']"
    },
    "bounds checking": {"NUMBA_BOUNDSCHECK": "1"},
    "optimization level": {"NUMBA_OPT": "0"},
    "CPU name": {"NUMBA_CPU_NAME": "x86-64" if BASELINE_TARGET.features else "cortex-a53"},
}
X86_MISMATCHES = {
    "unsupported feature": {"setup": MOCK_HOST_WITHOUT_AVX2},
    "unsupported feature with NUMBA_CPU_FEATURES": {
        "setup": MOCK_HOST_WITHOUT_AVX2,
        "NUMBA_CPU_FEATURES": "+sse2",
    },
    "disabled feature": {"NUMBA_CPU_FEATURES": "-fma"},
}


@requires_portable_target
@pytest.mark.parametrize(
    "mismatch", [*MISMATCHES, *(pytest.param(name, marks=requires_x86) for name in X86_MISMATCHES)]
)
def test_incompatible_portable_kernels_are_ignored(package, mismatch):
    build_portable_kernels(package)
    assert call_kernel(package, **(MISMATCHES | X86_MISMATCHES)[mismatch]) == ("2", True)


@requires_portable_target
def test_corrupt_or_stale_portable_kernels_are_ignored(package):
    (path,) = build_portable_kernels(package).glob("*.kernel")
    valid_content = path.read_bytes()
    path.write_bytes(flip_one_bit(valid_content))
    assert call_kernel(package) == ("2", True)
    path.write_bytes(valid_content)
    replace_in_file(package / "helper.py", "63", "24")
    assert call_kernel(package) == ("41", True)


@requires_portable_target
def test_compilation_notice_names_the_numba_version_of_the_wheel(package):
    build_portable_kernels(package)
    code = "from gbdt_fast.caller import compute_result; compute_result(0.5)"
    expected_text = f"require Numba {numba.__version__},"
    assert expected_text not in run_with_package(package, code)
    assert expected_text in run_with_package(package, f"{MOCK_NUMBA_VERSION}; {code}")


@requires_portable_target
def test_baseline_target_and_host_cpu_give_identical_models(tmp_path):
    code = """
        import hashlib, numpy as np, gbdt_fast as gf
        from gbdt_fast.engine.jit import cache
        cache.portable_kernels_enabled = False
        X = np.random.default_rng(0).normal(size=(20_000, 14))
        model = gf.train(X, X[:, 0] * X[:, 1] > X[:, 2], n_estimators=20, subsample=0.7)
        model.save("model.gbdt")
        model_file = open("model.gbdt", "rb").read()
        print(hashlib.sha256(model_file + model.predict_proba(X).tobytes()).hexdigest())
    """
    python_path = str(Path(gf.__file__).parents[1])
    host_output = run_python(code, tmp_path, PYTHONPATH=python_path)
    baseline_output = run_python(code, tmp_path, PYTHONPATH=python_path, **BASELINE_ENVIRONMENT)
    assert host_output.split()[0] == baseline_output.split()[0]


def run_background_task(package, executable):
    """Return the task's result, and how many times the calling process itself compiled it."""
    write_source(package / "caller.py", BACKGROUND_TASK_SOURCE)
    code = f"""
        import sys
        from gbdt_fast.caller import compute_result, double_value
        sys.executable = {str(executable)!r}
        print(compute_result(1), sum(double_value.stats.cache_misses.values()))
    """
    result, n_compilations = run_with_package(package, code).split()[:2]
    return result, int(n_compilations)


def test_worker_process_compiles_a_registered_task(package):
    assert run_background_task(package, sys.executable) == ("2", 0)


@pytest.mark.parametrize("executable", ["python-missing", "python-failing", "application"])
def test_task_is_compiled_in_process_without_a_usable_worker(package, executable):
    """`application` is an embedding program, which nothing may launch: not even Numba's pool."""
    for name in ("python-failing", "application"):
        (package / name).write_text('#!/bin/sh\ntouch "$0.ran"\nexit 1\n')
        (package / name).chmod(0o755)
    assert run_background_task(package, package / executable) == ("2", 1)
    expect_launch = executable == "python-failing" and os.name != "nt"
    assert (package / f"{executable}.ran").exists() == expect_launch


def test_example_job_has_the_numba_type_of_a_real_job(monkeypatch):
    link_launcher = scheduler._link_launcher
    multi_phase_job_types = []

    def record_link(task_function, plan_function, job_type):
        if plan_function is not None:  # Only the tree grower's job has phases.
            multi_phase_job_types.append(job_type)
        return link_launcher(task_function, plan_function, job_type)

    monkeypatch.setattr(scheduler, "_linked_launchers", {})
    monkeypatch.setattr(scheduler, "_link_launcher", record_link)
    gf.train(*make_regression_data(100), n_estimators=1)
    assert multi_phase_job_types == [numba.typeof(tree_grower.make_example_job())]
