"""Importers that translate other model formats into mlrt's IR. They leave optimising to passes.

The glossary in docs/architecture.md defines the project's terms, such as *cell*.
"""
