"""Tokens as bytes: the standard vocabulary, how other tokenizers spell, and translation between them.
`segment` cuts a span into a peer's own tokens, and `sandbox` runs the peer's tokenizer for it."""
