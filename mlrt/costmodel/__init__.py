"""Predicts a call's latency and memory by abstract interpretation and simulation.

The glossary in docs/architecture.md defines the project's terms, such as *abstract value*,
*stream*, *owner* and *region*.
"""
