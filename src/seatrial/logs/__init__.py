"""Readers of other tools' output, and the table of causes."""
