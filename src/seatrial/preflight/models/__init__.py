"""Models, from their headers alone."""
