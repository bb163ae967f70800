"""The CPU targets that a wheel's kernels are compiled for, and which of them the host can run."""

import functools
import platform
from typing import NamedTuple

import llvmlite.binding
import numba


class CpuTarget(NamedTuple):
    """An LLVM target, in the format of `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES`."""

    name: str
    features: str
    """Comma-separated feature names, each prefixed by `+` (enabled) or `-` (disabled)."""

    @property
    def enabled_features(self) -> set[str]:
        return self._select_features("+")

    @property
    def disabled_features(self) -> set[str]:
        return self._select_features("-")

    def _select_features(self, prefix: str) -> set[str]:
        return {feature[1:] for feature in self.features.split(",") if feature.startswith(prefix)}


_X86_V2_FEATURES = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
_X86_V3_FEATURES = f"{_X86_V2_FEATURES},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
_X86_V4_FEATURES = f"{_X86_V3_FEATURES},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"

PORTABLE_TARGETS = (
    (
        CpuTarget("x86-64-v4", f"{_X86_V4_FEATURES},-prefer-256-bit"),
        CpuTarget("x86-64-v3", _X86_V3_FEATURES),
    )
    if platform.machine().lower() in ("x86_64", "amd64")
    else (CpuTarget("generic", ""),)
)
"""The targets of a wheel's precompiled kernels, fastest first. The last is the baseline.

Every target has fused multiply-add, and so has every CPU that can run it. Portable kernels
therefore round exactly as kernels compiled for the host CPU do.
"""


@functools.cache
def find_compatible_targets(requested_target: CpuTarget) -> list[CpuTarget]:
    """List the portable targets whose code can replace code for Numba's `requested_target`.

    The host must support all of a target's features, `NUMBA_CPU_FEATURES` must not disable any of
    them, and `NUMBA_CPU_NAME` must be unset or name that target.
    """
    usable_features = _detect_host_features() - requested_target.disabled_features
    return [
        target
        for target in PORTABLE_TARGETS
        if target.enabled_features <= usable_features
        and numba.config.CPU_NAME in (None, target.name)
    ]


def _detect_host_features() -> set[str]:
    """Return the features that both the CPU and the operating system support."""
    try:
        features = llvmlite.binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot detect features on every platform.
        return set()
    return {name for name, is_enabled in features.items() if is_enabled}
