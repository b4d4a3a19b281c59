"""Run folders, and what is computed from stored Records."""
