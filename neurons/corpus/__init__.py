"""Corpora: files of any format are read into documents, indexed once, and shuffled into epochs.
`corpus.open_corpus` gives documents by index; `supply.Supply` gives a validator text that it has not sent."""
