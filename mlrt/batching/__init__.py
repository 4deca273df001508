"""`mlrt.batch_function`: concurrent calls share their passes over weights, or join their rows.

The glossary in docs/architecture.md defines the project's terms.
"""
