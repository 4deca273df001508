"""The events that a profiled or simulated call logs, and the history built from them."""
