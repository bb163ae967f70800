"""Threading layers, forking, global state and warm-up coverage, tested in subprocesses."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

import gbdt_fast as gf
from gbdt_fast.cli.warmup import compile_all_kernels
from gbdt_fast.engine.parallel.scheduler import resolve_thread_count
from tests.tables import run_python

PROJECT_ROOT = Path(__file__).parents[2]
TRAINING_SOURCE = """
    import hashlib, numpy as np, gbdt_fast as gf

    def hash_predictions(_=None):
        X = np.random.default_rng(0).random((40_000, 6))
        model = gf.train(X, X[:, 0] * X[:, 1], n_estimators=5, n_jobs=2)
        return hashlib.sha256(model.predict(X)).hexdigest()
"""


@pytest.fixture(scope="module", autouse=True)
def _warm_kernel_cache():
    compile_all_kernels()


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork and GNU OpenMP")
@pytest.mark.parametrize("threading_layer", ["omp", "workqueue"])
def test_threads_and_child_processes_give_identical_predictions(threading_layer, tmp_path):
    (tmp_path / "training_job.py").write_text(textwrap.dedent(TRAINING_SOURCE))
    code = """
        import multiprocessing, joblib, numba
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from training_job import hash_predictions

        hashes = [hash_predictions()]
        hashes += ThreadPoolExecutor(4).map(hash_predictions, range(8))
        for start_method in ("fork", "spawn"):
            with ProcessPoolExecutor(2, multiprocessing.get_context(start_method)) as pool:
                hashes += pool.map(hash_predictions, range(2))
        hashes += joblib.Parallel(n_jobs=2)(map(joblib.delayed(hash_predictions), range(2)))
        print(numba.threading_layer(), len(hashes), len(set(hashes)), numba.get_num_threads())
    """
    output = run_python(
        code, tmp_path, NUMBA_THREADING_LAYER=threading_layer, NUMBA_NUM_THREADS="3"
    )
    assert f"{threading_layer} 15 1 3" in output


def test_thread_count_respects_omp_num_threads_and_cpu_affinity(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert resolve_thread_count(None) == 1
    assert resolve_thread_count(5) == 5
    if sys.platform == "linux":
        code = """
            import os
            from gbdt_fast.engine.parallel.scheduler import resolve_thread_count
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            print(resolve_thread_count(-1))
        """
        assert run_python(code).strip() == "1"


def test_training_does_not_modify_global_state():
    code = """
        import gc, logging, os, signal, warnings, numba, numpy as np, scipy.linalg

        def capture_global_state():
            return (
                dict(os.environ),
                list(warnings.filters),
                list(logging.getLogger().handlers),
                signal.getsignal(signal.SIGINT),
                gc.isenabled(),
                np.geterr(),
                np.random.get_state()[1].tolist(),
                numba.get_num_threads(),
            )

        initial_state = capture_global_state()
        import gbdt_fast as gf
        X = np.random.default_rng(0).random((40_000, 2))
        gf.train(X, X[:, 0] + X[:, 1], n_estimators=2, n_jobs=2).predict(X)
        print(capture_global_state() == initial_state)
    """
    assert run_python(code).strip() == "True"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_repeated_training_does_not_leak_memory():
    code = """
        import numpy as np, gbdt_fast as gf
        X = np.random.default_rng(0).random((2000, 8))

        def measure_resident_megabytes(n_fits):
            for _ in range(n_fits):
                gf.train(X, X[:, 0] + X[:, 1], n_estimators=2).predict(X)
            return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6

        baseline_megabytes = measure_resident_megabytes(200)
        print(measure_resident_megabytes(1000) - baseline_megabytes)
    """
    assert float(run_python(code)) < 10


def test_warmup_compiles_every_kernel_that_a_use_case_needs():
    code = """
        from gbdt_fast.cli.warmup import compile_all_kernels
        from gbdt_fast.engine.jit import cache
        from tests import every_use

        compile_all_kernels()
        # Disable the cache, which may hold kernels that other tests compiled.
        cache.read_kernel = lambda key: None
        print("errors:", list(every_use.find_errors()))
    """
    assert "errors: []" in run_python(code, PROJECT_ROOT)


def test_use_case_check_reports_uncached_and_unreached_kernels():
    code = """
        from gbdt_fast.engine.jit import cache
        from tests import every_use

        read_kernel = cache.read_kernel
        cache.read_kernel = lambda key: (
            None if key.function == "_traverse_block" else read_kernel(key)
        )
        print(list(every_use.find_errors({"fitting": every_use.train_and_predict})))
    """
    errors = run_python(code, PROJECT_ROOT)
    assert "fitting compiled _traverse_block" in errors
    assert "no use case calls _bin_sparse_entries" in errors


def test_only_two_modules_use_private_numba_apis():
    private_api_pattern = re.compile(r"numba\.(core|np|_[a-z])|\.overloads")
    file_names = {
        path.name
        for path in Path(gf.__file__).parent.rglob("*.py")
        if private_api_pattern.search(path.read_text("utf-8"))
    }
    assert file_names == {"compiler.py", "dispatchers.py"}
