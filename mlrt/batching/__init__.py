"""`mlrt.batch_function`: concurrent calls of one function become one call on all their rows.

The glossary in docs/architecture.md defines the project's terms.
"""
