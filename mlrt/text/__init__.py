"""Programs as text, in a subset of MLIR's syntax. docs/text.md describes it.

The glossary in docs/architecture.md defines the project's terms, such as *cell*.
"""
