"""The objects that users hold. `mlrt` exports the public ones."""
