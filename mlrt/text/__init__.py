"""Programs as text, in a subset of MLIR's syntax. docs/text.md describes it."""
