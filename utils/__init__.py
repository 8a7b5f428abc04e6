"""Process plumbing: settings, logs, metrics, start and stop.
Nothing here knows about models or scores."""
