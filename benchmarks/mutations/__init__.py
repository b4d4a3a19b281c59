"""The mutation benchmark: faulty kernels, and which checkers notice. docs/mutations.md has the method."""
