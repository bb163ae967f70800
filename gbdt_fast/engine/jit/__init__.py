"""JIT infrastructure: kernel decorators, the on-disk cache, CPU targets and LLVM intrinsics."""
