"""CUDA source and built files."""
