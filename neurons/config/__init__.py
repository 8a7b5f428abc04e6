"""Every setting, declared once as a typed section beside its help.
Nothing here imports torch, so `--help` and flag errors answer at once."""
