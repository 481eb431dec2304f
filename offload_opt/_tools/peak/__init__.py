"""What fills the device when a compiled step is at its fullest."""
