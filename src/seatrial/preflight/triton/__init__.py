"""Kernel files that launch Triton kernels."""
