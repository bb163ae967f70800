"""The script of a background compilation process: compile one task into the kernel cache.

Arguments: the task's module, the task's name, and then each entry of the parent's `sys.path`.
Standard input: the pickled signature.
"""

import gc
import importlib
import os
import pickle
import sys

_NICENESS = 3
"""At this priority, two workers together get about as much CPU time as the parent process."""


def main() -> None:
    """Compile the task that the arguments name, and exit."""
    gc.disable()
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    module_name, task_name, *sys.path = sys.argv[1:]

    # Imported only now, so that it is the parent's copy of the package.
    from gbdt_fast.engine.jit import cache, dispatchers

    task = getattr(importlib.import_module(module_name), task_name)
    signature = pickle.load(sys.stdin.buffer)
    cache.portable_kernels_enabled = False
    dispatchers.cache_miss_hooks.clear()  # A worker must not start workers.
    task.compile(signature)
    os._exit(0)  # The parent is waiting, and a normal shutdown would free millions of objects.


if __name__ == "__main__":
    main()
