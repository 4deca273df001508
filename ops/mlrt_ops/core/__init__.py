"""Types, dimensions, the kernel record and scalar expressions."""
