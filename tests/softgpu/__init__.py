"""An emulated GPU under XLA's real CUDA runtime. See README.md."""
