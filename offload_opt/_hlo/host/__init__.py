"""Edits of host code, which XLA compiles as modules of their own."""
