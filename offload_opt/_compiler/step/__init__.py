"""Fits each update to the training step around it. `whole_step` lists the rewrites in order."""
