"""Training programs to read and copy. They use only the public API of offload_opt."""
