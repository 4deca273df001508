"""Types, kernels and native code for mlrt. Internal: users import only `mlrt`.

The glossary in docs/architecture.md defines the project's terms, such as *native plan*, *region*
and *scalar expression*.
"""
