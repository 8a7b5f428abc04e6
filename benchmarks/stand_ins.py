"""Peers that cost no model: real axons that send replies of a real size, at a real pace."""

import asyncio
import random

import numpy as np

from neurons.config.network import NetworkSettings, RegistrySettings
from neurons.node.membership import join
from protocol import Hotkey
from protocol.rpc.axon import Axon
from protocol.synapse import STANDARD_VOCAB_SIZE, LMReply, NextReply, Reply

TOKEN_SECONDS = 0.05  # replies that came all at once would be cheaper to read than real ones


class StandIn:
    model = "stand-in"

    def __init__(self, vocabulary):
        self.vocabulary = vocabulary

    async def forward(self, query, stake):
        def listed(*shape):
            tokens = np.random.randint(STANDARD_VOCAB_SIZE, size=shape, dtype=np.uint16)
            return np.full(shape, 0.9 / shape[-1], np.float32), tokens

        probabilities, tokens = listed(len(query.tokens), query.next_topk)
        phrases = NextReply(probabilities, np.ones(tokens.shape, np.uint8), tokens.ravel())
        return Reply(phrases, LMReply(*listed(*query.tokens.shape, query.lm_topk)))

    def stream(self, contexts, stake):
        return Guesses(len(contexts), self.vocabulary)


class Guesses:
    def __init__(self, rows, vocabulary):
        self._rows, self._vocabulary = rows, vocabulary

    async def start(self):
        await asyncio.sleep(random.uniform(0, 2 * TOKEN_SECONDS))
        return _noise(self._rows, self._vocabulary.buckets)

    async def within(self, buckets):
        return _noise(len(buckets), self._vocabulary.width)

    async def advance(self, tokens, keep):
        self._rows = int(keep.sum())
        return await self.start()

    def close(self):
        pass


def _noise(*shape):
    return np.random.uniform(-12, 0, shape).astype(np.float16)


async def serve(model, count):
    """Announce `count` peers that declare the tokenizer of `model`, and answer until stopped."""
    from neurons.model.transformers.checkpoint import read_tokenizer

    service = StandIn(read_tokenizer(model, False).vocabulary)
    with join(RegistrySettings(lifetime=900), NetworkSettings()) as membership:
        axons = {hotkey: Axon(service, hotkey) for hotkey in (Hotkey.generate() for _ in range(count))}
        for hotkey, axon in axons.items():
            address = f"127.0.0.1:{axon.bind('127.0.0.1', 0)}"
            await axon.start()
            membership.announce_server(hotkey, service.model, address, b"")
        print("ready", flush=True)
        await asyncio.Event().wait()
