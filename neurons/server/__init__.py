"""The server: the answers to each call, and `serve`, which ties them to the axon and the registry."""
