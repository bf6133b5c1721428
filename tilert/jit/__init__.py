"""Generates machine code: the IR builder, LLVM, instruction sets, and the cache of kernels."""
