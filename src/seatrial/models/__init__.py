"""Model shapes, and the op cases that a model implies."""
