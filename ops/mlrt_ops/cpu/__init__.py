"""Tapes: kernels turned into native calls over one arena, for operands of one layout.

`lowering` turns kernels into `calls` on `views`, `stages` groups the calls that can work on the
same rows while those are in cache, `arena` gives buffers their places, and `assembly` writes
the `words` of a `tape`, which `native.driver` runs. Nothing before `assembly` needs LLVM.
"""
