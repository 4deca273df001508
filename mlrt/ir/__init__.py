"""The SSA intermediate representation: its data, ops, builder, verifier and interpreter.

The glossary in docs/architecture.md defines the project's terms, such as *stream*, *promise* and
*cell*.
"""
