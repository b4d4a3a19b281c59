"""What a worker does with a backend."""
