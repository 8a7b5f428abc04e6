"""The thread that owns a model, and the scheduler of its streams and generations."""
