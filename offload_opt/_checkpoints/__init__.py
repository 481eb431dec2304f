"""What `offload_opt.checkpoint` needs beside Orbax: the leaves it takes, and its folders."""
