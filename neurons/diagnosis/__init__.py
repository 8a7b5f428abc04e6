"""Answers to an operator's two questions: will this model work (`check`), and why this weight (`explain`).
They reuse the server's and the validator's own code, and add only the judgement and the words."""
