"""The server: a responder computes answers, and one worker thread runs it.
`serve` ties them to the axon and the registry."""
