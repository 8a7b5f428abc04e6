"""Rows of a corpus that have not been sent, and the record of what was."""
