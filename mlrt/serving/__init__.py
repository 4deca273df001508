"""`mlrt serve`: the Open Inference Protocol over HTTP, with Starlette on Hypercorn.

The glossary in docs/architecture.md defines the project's terms, such as *streaming form*.
"""
