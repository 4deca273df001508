"""The planner: cuts each function into regions, and chooses how each of them runs."""
