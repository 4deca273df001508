"""Predicts a call's latency and memory by abstract interpretation and simulation."""
