"""One file for each family of kernels: its variants, how it is dispatched, and the sample that self-tests it."""
