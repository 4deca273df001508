"""Lowers kernels to device-neutral operations on strided views."""
