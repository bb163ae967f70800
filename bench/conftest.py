"""Timing, peak memory, and the table at the end. Linux only, since memory comes from /proc."""

import ctypes
import dataclasses
import gc
import json
import re
import subprocess
import sys
import time
import timeit
from pathlib import Path

import llvmlite.binding
import pytest

from bench.libraries import N_THREADS, OURS

TARGET_SECONDS = 0.5
MAX_REPEATS = 200

# A child inherits its parent's peak memory, so a small intermediate process launches it.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


@dataclasses.dataclass
class Result:
    case: str
    library: str
    seconds: float
    mebibytes: float
    loss: float | None = None
    is_peer: bool = True
    comment: str = ""


RESULTS: list[Result] = []


def pytest_addoption(parser):
    parser.addoption(
        "--suite", type=Path, help="a directory of public tables, for the cases that need them"
    )
    parser.addoption("--repeats", type=int, default=2, help="the minimum repeats for each library")
    parser.addoption("--results", type=Path, help="write the figures here as JSON")


def _read_memory_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class Timer:
    """Records the best of several repeats. All libraries in a case get the same number."""

    def __init__(self, min_repeats: int) -> None:
        self._min_repeats = min_repeats
        self._repeats_by_case: dict[str, int] = {}

    def time_function(self, case: str, library: str, function, is_peer: bool = True):
        """Time a function. Return its value, and the result to add a loss to."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, started = _read_memory_mib("VmRSS"), time.perf_counter()
        value = function()
        first_seconds, peak_increase = (
            time.perf_counter() - started,
            _read_memory_mib("VmHWM") - before,
        )
        max_repeats = min(MAX_REPEATS, int(TARGET_SECONDS / first_seconds))
        n_repeats = self._repeats_by_case.setdefault(case, max(self._min_repeats, max_repeats))
        best = min([first_seconds, *timeit.repeat(function, repeat=n_repeats - 1, number=1)])
        RESULTS.append(Result(case, library, best, peak_increase, is_peer=is_peer))
        return value, RESULTS[-1]

    def get_results(self, case: str) -> dict[str, Result]:
        """Return a case's results so far, by library."""
        return {result.library: result for result in RESULTS if result.case == case}

    def record_time(self, case: str, library: str, seconds: float) -> None:
        """Record a time that was measured elsewhere."""
        RESULTS.append(Result(case, library, seconds, 0.0, is_peer=False))

    def time_process(
        self, case: str, library: str, *command, is_peer: bool = True, **options
    ) -> Result:
        """Time a whole process, and take its peak memory."""
        launch_command = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
        stdout, result = self.time_function(
            case,
            library,
            lambda: (
                subprocess.run(launch_command, check=True, capture_output=True, **options).stdout
            ),
            is_peer,
        )
        result.mebibytes = float(stdout)
        return result


@pytest.fixture(scope="session")
def timer(request):
    return Timer(request.config.getoption("--repeats"))


@pytest.fixture(scope="session", autouse=True)
def _compile_kernels():
    from gbdt_fast.cli.warmup import compile_all_kernels

    compile_all_kernels()


@pytest.fixture(scope="session")
def suite(request):
    return request.config.getoption("--suite") or pytest.skip("needs --suite")


def pytest_terminal_summary(terminalreporter, config):
    write = terminalreporter.write_line
    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    write(f"{N_THREADS} threads of {processor} ({llvmlite.binding.get_host_cpu_name()})")
    for case in dict.fromkeys(result.case for result in RESULTS):
        results = [result for result in RESULTS if result.case == case]
        ours = next((result for result in results if result.library == OURS), results[0])
        peers = [result for result in results if result is not ours and result.is_peer]
        best = min(peers, key=lambda result: result.seconds, default=None)
        write(
            f"\n{case}"
            + (f": {best.seconds / ours.seconds:.2f}x the speed of {best.library}" if best else "")
        )
        for result in results:
            loss = "" if result.loss is None else f"loss {result.loss:.5g}"
            measurements = (
                f"{result.seconds * 1e3:12,.3f} ms {result.seconds / ours.seconds:7.2f}x "
                f"{result.mebibytes:7,.0f} MiB"
            )
            write(f"  {result.library:32}{measurements}  {loss} {result.comment}".rstrip())
    if path := config.getoption("--results"):
        path.write_text(json.dumps(list(map(dataclasses.asdict, RESULTS)), indent=1))
