"""The programs: server, validator, training and the logitnet command.
Nothing here is a public library."""
