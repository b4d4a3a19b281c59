"""Backends: one file or folder each. Only workers import them."""
