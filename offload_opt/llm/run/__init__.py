"""A run of `finetune`, from its settings to its export. Start reading at `command`.

command, preparing      what the settings ask for: to show the data, to plan, or to tune
claims, origin          the run's folder, and the record of what it was made from
job                     one run: the data, the weights, the latest checkpoint and the export
loop, tuning            the training loop, which the recipes share, and the steps that it drives
scoring, reference      the losses of a batch and of the held-out rows
saves, metrics          what a run writes as it goes
"""
