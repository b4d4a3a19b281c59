"""WGSL: a user's file, and the kernels of `native`."""
