"""`python -m offload_opt`: the `offload-opt` command."""

import sys

from offload_opt._cli import main

sys.exit(main())
