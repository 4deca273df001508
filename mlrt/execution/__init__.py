"""What generated code uses while a call runs: its context, the ops that wait, and diagnostics."""
