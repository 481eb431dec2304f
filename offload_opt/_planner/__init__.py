"""Asks the real compilers what a step needs on an accelerator that is not here."""
