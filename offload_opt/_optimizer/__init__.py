"""`offload` and `on_host`: traces an optimizer, and leaves it in the step as one marker."""
