"""What two strangers must agree on: the wire, identities, records and the standard vocabulary.
The names in `__all__` are the public library."""
