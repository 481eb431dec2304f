"""`plan`, which runs the real compilers in a child process."""
