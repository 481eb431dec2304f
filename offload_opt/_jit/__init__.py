"""`offload_opt.jit`: its arguments, its donation and its ahead-of-time stages."""
