"""The records that the passes hand each other. Each prints with `str()`."""
