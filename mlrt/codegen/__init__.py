"""Generates Python code for a module's execution plans, for the scheduler to run.

The glossary in docs/architecture.md defines the project's terms, such as *execution plan*, *frame*
and *inline form*.
"""
