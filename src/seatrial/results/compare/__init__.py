"""Decides whether a candidate is worse than a baseline. docs/compare.md explains the statistics."""
