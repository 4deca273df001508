"""Admits calls, binds their inputs, starts them and returns their outputs.

The glossary in docs/architecture.md defines the project's terms, such as *entry*, *owner* and
*stream*.
"""
