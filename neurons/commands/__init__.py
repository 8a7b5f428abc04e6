"""One class for each command: its settings, and what it does with them.
Heavy imports happen inside `run`, after the flags are parsed."""
