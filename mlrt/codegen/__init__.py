"""Generates Python code for a module's execution plans, for the scheduler to run."""
