"""Importers that translate other model formats into mlrt's IR. They leave optimising to passes."""
