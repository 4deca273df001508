"""Types, kernels and native code for mlrt. Internal: users import only `mlrt`."""
