"""The command, with even a tiny model's arrays on the host."""

import functools
import sys

import offload_opt
from offload_opt import _cli
from offload_opt._trainer import weights
from offload_opt.llm import optimizers
from offload_opt.llm.hub import loading

if __name__ == "__main__":
    optimizers.offload = functools.partial(offload_opt.offload, min_size=256)
    weights.to_host = loading.to_host = functools.partial(offload_opt.to_host, min_size=256)
    sys.exit(_cli.main())
