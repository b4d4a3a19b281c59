"""Runs a whole model on ExecuTorch: one that Seatrial exports, or a user's own `.pte` file."""
