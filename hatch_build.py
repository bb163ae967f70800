"""The Hatch build hook that adds precompiled portable kernels to a wheel.

Numba reads its CPU target from the environment at import, so each build step runs this file in a
subprocess. The first step runs the warm-up for the baseline target, to list the kernels and their
signatures. The other steps only compile that list, so the build machine need not support every
target.
"""

import gc
import importlib
import importlib.metadata
import os
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PROJECT_ROOT = Path(__file__).resolve().parent
_KERNEL_LIST_FILE_NAME = "kernels.pickle"
_KERNEL_DIRECTORY_NAME = "kernels"
_MAX_BUILD_PROCESSES = 4


class KernelBuildHook(BuildHookInterface):
    """Adds the kernels to a wheel, and tags it for this Python version and platform."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._build_directory = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        sys.path.insert(0, str(_PROJECT_ROOT))
        from gbdt_fast.engine.jit import cache

        kernel_directory = _compile_portable_kernels(Path(self._build_directory.name))
        requirements_path = kernel_directory / cache.REQUIREMENTS_FILE_NAME
        requirements_path.write_text(cache.describe_requirements(), "ascii")
        path_in_wheel = cache.PORTABLE_DIRECTORY.relative_to(_PROJECT_ROOT).as_posix()
        build_data["force_include"][str(kernel_directory)] = path_in_wheel
        build_data["pure_python"] = False
        build_data["infer_tag"] = True
        build_data["dependencies"] += [
            f"{name}=={importlib.metadata.version(name)}; extra == 'pinned'"
            for name in ("numba", "llvmlite")
        ]

    def finalize(self, *_: Any) -> None:
        self._build_directory.cleanup()


def _compile_portable_kernels(build_directory: Path) -> Path:
    """Compile every kernel for every portable target, and return the directory that holds them."""
    from gbdt_fast.engine.jit.cpu_targets import PORTABLE_TARGETS, find_compatible_targets
    from gbdt_fast.engine.parallel.scheduler import resolve_thread_count

    baseline_target = PORTABLE_TARGETS[-1]
    if not find_compatible_targets(baseline_target):
        raise RuntimeError(
            f"building kernels requires a CPU that supports the {baseline_target.name} target"
        )
    kernel_directory = build_directory / _KERNEL_DIRECTORY_NAME
    kernel_directory.mkdir()
    _run_build_step(build_directory, baseline_target)
    n_shards = min(resolve_thread_count(None), _MAX_BUILD_PROCESSES)
    with ThreadPoolExecutor(n_shards) as pool:
        futures = [
            pool.submit(_run_build_step, build_directory, target, shard, n_shards)
            for target in PORTABLE_TARGETS
            for shard in range(n_shards)
        ]
    for future in futures:
        future.result()
    return kernel_directory


def _run_build_step(build_directory: Path, target: Any, *arguments: int) -> None:
    """Run this file in a subprocess in which Numba compiles for `target`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment = inherited | {
        "NUMBA_CPU_NAME": target.name,
        "NUMBA_CPU_FEATURES": target.features,
        "NUMBA_CACHE_DIR": str(build_directory),
        "NUMBA_DISABLE_INTEL_SVML": "1",  # Users may not have that library.
    }
    command = [sys.executable, __file__, str(build_directory), *map(str, arguments)]
    subprocess.run(command, env=environment, check=True)


def _write_kernel_list(build_directory: Path) -> None:
    """Run the warm-up, and record each kernel and signature that it compiled."""
    from gbdt_fast.cli.warmup import compile_all_kernels
    from gbdt_fast.engine.jit.dispatchers import EntryPointDispatcher

    compile_all_kernels()
    kernels = [
        (dispatcher.__module__, dispatcher.__name__, signature)
        for dispatcher in gc.get_objects()
        if isinstance(dispatcher, EntryPointDispatcher)
        for signature in dispatcher.signatures
    ]
    (build_directory / _KERNEL_LIST_FILE_NAME).write_bytes(pickle.dumps(sorted(kernels, key=repr)))


def _export_kernels(build_directory: Path, shard: int, n_shards: int) -> None:
    """Compile one `shard` of the kernel list, and copy it from the cache for the wheel."""
    from gbdt_fast.engine.jit import cache, dispatchers

    kernels = pickle.loads((build_directory / _KERNEL_LIST_FILE_NAME).read_bytes())
    for module_name, kernel_name, signature in kernels[shard::n_shards]:
        dispatcher = getattr(importlib.import_module(module_name), kernel_name)
        # An import may enable background compilation, which would repeat other shards' work.
        dispatchers.cache_miss_hooks.clear()
        dispatcher.compile(signature)
        key = dispatcher.get_cache_key(signature)
        if (payload := cache.read_kernel(key)) is None:
            raise RuntimeError(f"kernel {kernel_name} was compiled but not written to the cache")
        cache.write_kernel(key, payload, build_directory / _KERNEL_DIRECTORY_NAME)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        _write_kernel_list(Path(sys.argv[1]))
    else:
        _export_kernels(Path(sys.argv[1]), *map(int, sys.argv[2:]))
