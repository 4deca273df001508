"""The XLA back end: kernels as operations of JAX, compiled for a device and launched on it.

Only placed programs import this package, since it imports JAX. It uses JAX's public API, and
changes none of its global settings.
"""
