"""What plain transformers computes, one row at a time: the truth that tests and benchmarks compare with."""

import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Direct:
    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    @torch.inference_mode()
    def nats(self, ids):
        """The loss of each token after the first."""
        ids = torch.as_tensor(ids, dtype=torch.long)
        logits = self.model(ids[None, :-1]).logits[0, :, : len(self.tokenizer)]
        return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").double().numpy()

    def bits(self, context, span):
        """The span's bits after the context; NaN where a token straddles the cut, or a byte is lost."""
        known, whole = self.tokenizer.encode(context), self.tokenizer.encode(context + span)
        if whole[: len(known)] != known or self.tokenizer.decode(whole) != context + span:
            return math.nan
        return self.nats(whole)[len(known) - 1 :].sum() / math.log(2)
