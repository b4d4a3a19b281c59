"""Views of Records, for the terminal and the browser."""
