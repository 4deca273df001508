"""The objects that users hold. `mlrt` exports the public ones.

The glossary in docs/architecture.md defines the project's terms, such as *entry*, *cell* and
*stream*.
"""
