"""What a step does: `explain` reads its program, and `audit` reads what XLA made of it."""
