"""Importers of other formats. They only translate; the passes do the rest."""
