"""Types, dimensions, the kernel record and scalar expressions.

The glossary in docs/architecture.md defines the project's terms, such as *hole*, *sweep* and
*axis map*.
"""
