"""Values at the boundary with user code: conversion, nesting, sharing and ownership.

The glossary in docs/architecture.md defines the project's terms, such as *cell*.
"""
