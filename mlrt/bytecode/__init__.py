"""Register bytecode and the `.mlrt` file. docs/format.md specifies both.

The glossary in docs/architecture.md defines the project's terms, such as *stream* and *cell*.
"""
