"""Edits of a GPU's program: the buffers that it shares, and the order that it runs in."""
