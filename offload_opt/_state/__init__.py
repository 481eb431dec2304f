"""Which leaves of state live where, how they are sharded, and how to move and check them."""
