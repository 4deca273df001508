"""Measures this machine for the cost model, as `mlrt calibrate` does.

The glossary in docs/architecture.md defines the project's terms, such as *sweep* and *stream*.
"""
