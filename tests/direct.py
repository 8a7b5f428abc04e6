"""Models shared by the tests of one process, and plain transformers to check them against."""

import asyncio
import atexit
import contextlib
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
import transformers

from neurons.config.common import Compute
from neurons.model.loading import load_model
from neurons.server.responder import Responder
from protocol.rpc import codec
from protocol.synapse import STANDARD_VOCAB_SIZE, Query
from protocol.vocab.standard import standard_vocabulary
from tests import tiny
from tests.network import model_service
from utils.jobs import finish

FAMILIES = ["gpt2", "opt", "sentencepiece", "biogpt"]


@dataclass
class Pair:
    """One model, as a server has it and as transformers does. Tests must not change a shared one."""

    name: str
    precision: str = "float32"
    device: str = "cpu"

    @cached_property
    def model(self):
        return load_model(str(self.name), Compute(device=self.device, precision=self.precision))

    @cached_property
    def responder(self):
        return Responder(self.model)

    @cached_property
    def plain(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32).eval()

    @property
    def tokenizer(self):
        return self.model.tokenizer

    @torch.no_grad()
    def direct(self, ids):
        """Log-probabilities [len(ids), the tokenizer's length] for one row, with no mask and no cache."""
        logits = self.plain(torch.tensor([ids]), use_cache=False).logits[0, :, : len(self.tokenizer.tokens)]
        return logits.log_softmax(-1).numpy()

    def direct_losses(self, ids, targets):
        """The nats of each target after `ids`."""
        return -self.direct([*ids, *targets[:-1]])[len(ids) - 1 + np.arange(len(targets)), targets]

    def ask(self, rows, next_topk=64, lm_topk=64):
        """Rows of standard tokens, or one text. The reply goes through every check that a validator makes."""
        query = Query(np.array([standard(rows)] if isinstance(rows, str) else rows), next_topk, lm_topk)
        return codec.decode_reply(codec.encode_reply(finish(self.responder.forward(query))), query)

    def streamed(self, contexts, targets):
        """The nats of each target token, read from a stream's messages."""
        with model_service(self.model) as service, ThreadPoolExecutor(1) as apart:  # from any running loop
            played = stream_nats(service.stream(contexts, 0), targets, self.tokenizer.vocabulary.width)
            return apart.submit(asyncio.run, played).result()

    def assert_exact(self, contexts, spans, tolerance=1e-4):
        """Ragged rows, in a batch and in a stream, get the losses that each gets alone from transformers."""
        rows, targets = ([self.tokenizer.encode(text) for text in texts] for texts in (contexts, spans))
        found = zip(self.model.token_losses(rows, targets), self.streamed(contexts, targets), strict=True)
        for row, target, (batched, streamed) in zip(rows, targets, found, strict=True):
            expected = self.direct_losses(self.tokenizer.bos + row, target)
            np.testing.assert_allclose(batched, expected, atol=tolerance)
            np.testing.assert_allclose(streamed, expected, atol=tolerance, rtol=1e-3)  # float16 on the wire


async def stream_nats(stream, targets, width):
    """Name each row's targets to a stream that has not started. Gives the nats of each."""
    nats, live = [[] for _ in targets], np.arange(len(targets))
    with contextlib.closing(stream):
        buckets = await stream.start()
        while len(live):
            tokens, at = np.array([targets[row][len(nats[row])] for row in live]), np.arange(len(live))
            within = await stream.within(tokens // width)
            for row, cost in zip(
                live, -buckets[at, tokens // width].astype(float) - within[at, tokens % width], strict=True
            ):
                nats[row].append(cost)
            keep = np.array([len(nats[row]) < len(targets[row]) for row in live])
            if len(live := live[keep]):
                buckets = await stream.advance(tokens, keep)
    return nats


@cache
def pair(name, **settings):
    """A family of tests.tiny, or a hub name."""
    if name not in FAMILIES:
        return Pair(name)
    folder = Path(tempfile.mkdtemp(prefix="logitnet-test-"))
    atexit.register(shutil.rmtree, folder)
    return Pair(getattr(tiny, f"tiny_{name}")(folder, **settings))


def byte_model(folder, kind="gpt2", **settings):
    """A model with ByT5's 384 tokens, which is quick to save and to load."""
    return tiny.tiny_model(folder, kind, transformers.ByT5Tokenizer(), **settings)


def standard(text):
    return standard_vocabulary().encode(text)


def dense(reply, row=0):
    """A row of a TextCausalLM reply, as probabilities [positions, the standard vocabulary]."""
    listed = zip(reply.lm.tokens[row], reply.lm.probabilities[row], strict=True)
    return np.stack([np.bincount(tokens, shares, STANDARD_VOCAB_SIZE) for tokens, shares in listed])


def phrases(reply, row=0):
    """A row of a TextCausalLMNext reply, as the probability of each string of bytes."""
    found = {}
    for tokens, probability in reply.next.phrases(row):
        text = standard_vocabulary().decode(tokens)
        found[text] = found.get(text, 0) + probability
    return found


def edit_weights(folder, change):
    """Call `change` on the saved tensors, by name, and save them again."""
    from safetensors.torch import load, save_file

    file = Path(folder, "model.safetensors")
    weights = load(file.read_bytes())
    change(weights)
    save_file(weights, file, {"format": "pt"})
    return folder
