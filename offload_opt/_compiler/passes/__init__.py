"""Compiles one update. `pipeline` lists the passes in order."""
