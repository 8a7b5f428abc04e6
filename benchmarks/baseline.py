"""The three synapses in plain transformers and float32, as one would first write them.

It is spared the translation of its predictions, so for other tokenizers it does less than a server.
"""

import numpy as np
import torch

from protocol.synapse import LMReply, NextReply, Reply
from protocol.vocab.standard import standard_vocabulary


def left_padded(rows):
    longest = max(map(len, rows))
    ids = torch.tensor([[0] * (longest - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in rows])
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}


@torch.inference_mode()
def forward(model, tokenizer, query):
    texts = [standard_vocabulary().decode(row) for row in query.tokens.tolist()]
    rows = [tokenizer.bos + tokenizer.encode_bytes(text) for text in texts]
    logits = model(**left_padded(rows), use_cache=False).logits
    if query.lm_topk:
        top = logits.softmax(-1).topk(query.lm_topk)
        return Reply(lm=LMReply(top.values.numpy(), top.indices.numpy()))
    top = logits[:, -1].softmax(-1).topk(query.next_topk)
    return Reply(
        NextReply(top.values.numpy(), np.ones(top.values.shape, np.uint8), top.indices.numpy().ravel())
    )


class Stream:
    """A loop over the default dynamic cache, which drops each row once it is finished."""

    @torch.inference_mode()
    def __init__(self, model, tokenizer, contexts):
        self.model, self.vocabulary = model, tokenizer.vocabulary
        inputs = left_padded([tokenizer.bos + tokenizer.encode(context) for context in contexts])
        self.mask = inputs["attention_mask"]
        self._read(model(**inputs, use_cache=True, logits_to_keep=1))

    def _read(self, output):
        self.cache = output.cache
        size, width = len(self.vocabulary.tokens), self.vocabulary.width
        own = output.logits[:, -1, :size].log_softmax(-1)
        self.table = torch.nn.functional.pad(own, (0, -size % width), value=-torch.inf).unflatten(
            1, (-1, width)
        )

    async def start(self):
        return self.table.logsumexp(-1).half().numpy()

    async def within(self, buckets):
        return self.table[np.arange(len(buckets)), buckets].log_softmax(-1).half().numpy()

    async def advance(self, tokens, keep):
        self._feed(tokens, keep)
        return await self.start()

    @torch.inference_mode()
    def _feed(self, tokens, keep):
        if not keep.all():
            self.cache.batch_select_indices(torch.from_numpy(np.flatnonzero(keep)))
        self.mask = torch.nn.functional.pad(self.mask[keep], (0, 1), value=1)
        ids, positions = torch.from_numpy(tokens[keep, None]), self.mask.sum(1, keepdim=True) - 1
        self._read(
            self.model(
                ids, attention_mask=self.mask, position_ids=positions, cache=self.cache, use_cache=True
            )
        )

    def close(self):
        self.cache = None
