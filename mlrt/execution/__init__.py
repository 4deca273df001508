"""What generated code uses while a call runs: its context, the ops that wait, and diagnostics.

The glossary in docs/architecture.md defines the project's terms, such as *stream*, *frame* and
*cell*.
"""
