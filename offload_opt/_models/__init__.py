"""The models that can be planned by name."""
