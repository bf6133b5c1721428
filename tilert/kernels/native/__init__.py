"""Kernels generated as LLVM IR with explicit vectors, and compiled for the host at first use."""
