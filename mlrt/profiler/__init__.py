"""Profiles and cost estimates as users hold them, and their reports."""
