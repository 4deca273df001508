"""Register bytecode and the `.mlrt` file. docs/format.md specifies both."""
