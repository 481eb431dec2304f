"""Fits a run's step to a machine, through `Trainer` and `plan`. Start reading at `steps`."""
