"""From JAX to a graph, and back."""
