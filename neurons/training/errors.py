"""The one way in which a run with good input can fail."""


class TrainingError(Exception):
    """The run cannot go on: it diverged, or a participant left. The message is one line for the user."""
