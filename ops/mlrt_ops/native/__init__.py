"""Kernels generated with LLVM for this machine's CPU. Importing any of them loads llvmlite."""
