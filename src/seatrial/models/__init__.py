"""Models: their shapes and the op cases that those imply, their weights, tokenizers and float reference."""
