"""What tells users about a step or a machine: `explain`, `audit`, `plan` and `doctor`."""
