"""Any Hugging Face causal LM, loaded, tuned for this machine and run in short slices.
The server, the validator's reference and training all get their models from `loading`."""
