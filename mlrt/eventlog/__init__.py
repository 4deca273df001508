"""The events that a profiled or simulated call logs, and the history built from them.

The glossary in docs/architecture.md defines the project's terms, such as *stream*, *owner* and
*worker slot*.
"""
