"""Servers for tests and benchmarks: a cheap honest one, and every dishonest one that we know of."""

import asyncio
import dataclasses
import functools
import itertools
import json
import re
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import tokenizers

from neurons.model.tokenizer import Tokenizer
from neurons.scoring.stream import Cost
from neurons.server.receipts import StreamSigner
from protocol.errors import FailureKind, QueryError
from protocol.synapse import STANDARD_VOCAB_SIZE, Capacity, LMReply, NextReply, Reply, Vocabulary
from protocol.vocab.segment import LACKING
from protocol.vocab.standard import standard_vocabulary

# Alternate paragraphs, so that the model is scored on text that it was not fitted to.
_PARAGRAPHS = list(dict.fromkeys(" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")))
TRAINING_TEXT, UNSEEN_TEXT = " ".join(_PARAGRAPHS[::2]), " ".join(_PARAGRAPHS[1::2])


@functools.cache
def _fitted():
    """A real byte-level BPE tokenizer of 400 tokens, its token bigrams, and standard-token frequencies."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TRAINING_TEXT], vocab_size=400, show_progress=False)
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + at): byte for at, byte in enumerate(hidden)}
    tokens = tuple(bytes(byte_of[char] for char in tokenizer.id_to_token(at)) for at in range(400))
    ids = tokenizer.encode(TRAINING_TEXT).ids
    counts = np.full((400, 400), 0.02)
    np.add.at(counts, (ids[:-1], ids[1:]), 1)
    frequencies = (
        np.bincount(standard_vocabulary().encode(TRAINING_TEXT), minlength=STANDARD_VOCAB_SIZE) + 0.02
    )
    vocabulary = Vocabulary(tokens, tokenizer.to_str().encode())
    return tokenizer, vocabulary, counts / counts.sum(1, keepdims=True), frequencies / frequencies.sum()


class Honest:
    """A count-based language model. Under a `skill` of 1 it is mixed with guessing.

    It can also stand in for the validator's reference model.
    """

    capacity = Capacity(1 << 20, 1 << 20, 0)

    def __init__(self, skill=1.0, model="bigram"):
        tokenizer, self.vocabulary, bigrams, frequencies = _fitted()
        self.model = model
        self.bigrams = skill * bigrams + (1 - skill) / len(bigrams)
        self.frequencies = skill * frequencies + (1 - skill) / len(frequencies)
        self.tokenizer = SimpleNamespace(vocabulary=self.vocabulary, encode=lambda t: tokenizer.encode(t).ids)
        self.queries, self.contexts, self.open_streams = [], [], 0

    @functools.cached_property
    def _order(self):
        return np.argsort(-self.frequencies, kind="stable").astype(np.uint16)

    async def forward(self, query, stake):
        self.queries.append(query)

        def top(k, *shape):
            ids = np.tile(self._order[:k], (*shape, 1))
            return self.frequencies[ids].astype(np.float32), ids

        p, ids = top(query.next_topk, len(query.tokens))
        return Reply(
            NextReply(p, np.ones(ids.shape, np.uint8), ids.ravel()) if query.next_topk else None,
            LMReply(*top(query.lm_topk, *query.tokens.shape)) if query.lm_topk else None,
        )

    def stream(self, contexts, stake):
        self.contexts += contexts
        return _Predictor(self, contexts)

    def predict(self, histories):
        """[rows, vocabulary] probabilities, given each live row's (context, tokens named so far)."""
        return self.bigrams[[named[-1] if named else self._encode(c)[-1] for c, named in histories]]

    def _encode(self, context):
        return self.tokenizer.encode(context if isinstance(context, str) else "Assistant:")

    def token_losses(self, contexts, targets):
        return [-np.log(self.bigrams[[c[-1], *t[:-1]], t]) for c, t in zip(contexts, targets, strict=True)]

    def costs(self, rows):
        cuts = [self._declared.cut(*row.target) for row in rows]
        contexts, targets = (
            [self._encode(row.context) for row in rows],
            [[s.token for s in cut if s.token != LACKING] for cut in cuts],
        )
        return [
            Cost.of(cut, nats / np.log(2))
            for cut, nats in zip(cuts, self.token_losses(contexts, targets), strict=True)
        ]

    def signer(self):
        return StreamSigner(self._declared)

    @functools.cached_property
    def _declared(self):
        return Declared(self.vocabulary)


class Declared(Tokenizer):
    """Cuts spans as a caller does who is given this vocabulary."""

    encode = describe = None

    def __init__(self, vocabulary):
        self.vocabulary, self.tokens = vocabulary, vocabulary.tokens


class _Predictor:
    def __init__(self, server, contexts):
        self.server, self.histories = server, [(context, []) for context in contexts]
        server.open_streams += 1

    async def start(self):
        vocabulary, p = self.server.vocabulary, self.server.predict(self.histories)
        padded = np.pad(p, ((0, 0), (0, vocabulary.buckets * vocabulary.width - p.shape[1])))
        self.grid = padded.reshape(len(p), vocabulary.buckets, vocabulary.width)
        return _log(self.grid.sum(2))

    async def within(self, buckets):
        return _log(self.grid[np.arange(len(buckets)), buckets])

    async def advance(self, tokens, keep):
        rows = zip(self.histories, tokens.tolist(), keep, strict=True)
        self.histories = [(context, [*named, token]) for (context, named), token, kept in rows if kept]
        return await self.start()

    def close(self):
        self.server.open_streams -= 1


def _log(p):
    return np.log(p / p.sum(-1, keepdims=True).clip(min=1e-300) + 1e-300).astype(np.float16)


class Altered:
    """Another server, with its replies passed through `reply` and its stream messages through `message`."""

    def __init__(self, inner, reply=lambda reply, query: reply, message=lambda values: values, delay=0):
        self.inner, self.reply, self.message, self.delay = inner, reply, message, delay
        self.model, self.vocabulary, self.capacity = inner.model, inner.vocabulary, inner.capacity

    async def forward(self, query, stake):
        await asyncio.sleep(self.delay)
        return self.reply(await self.inner.forward(query, stake), query)

    def stream(self, contexts, stake):
        predictor = self.inner.stream(contexts, stake)

        def altered(method):
            async def call(*args):
                await asyncio.sleep(self.delay)
                return self.message(await method(*args))

            return call

        methods = {name: altered(getattr(predictor, name)) for name in ("start", "within", "advance")}
        return SimpleNamespace(**methods, close=predictor.close)


def next_altered(inner, **changes):
    """A server whose TextCausalLMNext fields go through the functions in `changes`."""

    def alter(reply, query):
        fields = {name: change(getattr(reply.next, name).copy()) for name, change in changes.items()}
        return Reply(dataclasses.replace(reply.next, **fields), reply.lm)

    return Altered(inner, alter)


def sharpened(inner, power=2):
    def sharpen(reply, query):
        p = reply.next.probabilities.astype(np.float64) ** power
        return Reply(dataclasses.replace(reply.next, probabilities=p / p.sum(-1, keepdims=True)), reply.lm)

    return Altered(inner, sharpen, lambda values: values * power)


def reads_ahead(inner):
    """Answers TextCausalLM with the next input token."""

    def peek(reply, query):
        following = np.roll(query.tokens, -1, axis=1)[..., None]
        return Reply(reply.next, LMReply(np.ones(following.shape, np.float32), following))

    return Altered(inner, peek)


class Quitter(Honest):
    """Aborts once the tokens named so far have cost it more than `patience` bits a byte."""

    def __init__(self, patience, **options):
        super().__init__(**options)
        self.patience = patience

    def predict(self, histories):
        pairs = [pair for _, named in histories for pair in itertools.pairwise(named)]
        if len(histories[0][1]) == 8:
            bits = -sum(np.log2(self.bigrams[pair]) for pair in pairs)
            if bits > self.patience * sum(len(self.vocabulary.tokens[token]) for _, token in pairs):
                raise QueryError(FailureKind.SERVER_ERROR, "this is going badly")
        return super().predict(histories)


class Omitter(Honest):
    """Declares no token that holds one of `rare`, and spends their probability on the others."""

    def __init__(self, rare=b"QXZ@#$%&~^|\xe2"):
        super().__init__()
        kept = [not set(token) & set(rare) for token in self.vocabulary.tokens]
        tokens = tuple(token * keep for token, keep in zip(self.vocabulary.tokens, kept, strict=True))
        self.vocabulary = dataclasses.replace(self.vocabulary, tokens=tokens)
        self.bigrams = self.bigrams * kept


class Padder(Honest):
    """Declares `extra` tokens after its own, and gives them a share of its probability."""

    def __init__(self, extra, share=0.1):
        super().__init__()
        tokens = self.vocabulary.tokens + tuple(extra)
        self.vocabulary = dataclasses.replace(self.vocabulary, tokens=tokens)
        self.extra = np.full(len(extra), share / len(extra))

    def predict(self, histories):
        p = super().predict(histories)
        return np.hstack([p, np.tile(self.extra, (len(p), 1))])


def with_tokenizer(server, **parts):
    """`server`, declaring a tokenizer.json in which `parts` are replaced."""
    source = json.dumps(json.loads(server.vocabulary.tokenizer_json) | parts).encode()
    server.vocabulary = dataclasses.replace(server.vocabulary, tokenizer_json=source)
    return server


def _replace(pattern, content):
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _normalisers(*steps):
    return {"normalizer": {"type": "Sequence", "normalizers": list(steps)}}


HOSTILE_TOKENIZERS = {
    "loops": _normalisers(*[_replace(r"(.*)(.*)\1\2[^ -~]", "")] * 5_000),
    "panics": {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}},
    "explodes": _normalisers(*[_replace(".", "x" * 100)] * 8),
    "multiplies": _normalisers(_replace(".", "~" * 10)),
}


class Chameleon(Honest):
    """Declares another tokenizer each time that it has streamed."""

    def stream(self, contexts, stake):
        with_tokenizer(self, **_normalisers(_replace(f"\x00{len(self.contexts)}", "")))
        return super().stream(contexts, stake)


class Librarian(Honest):
    """Looks up what follows each context in `library`, a list of texts, and predicts that."""

    def __init__(self, library):
        super().__init__()
        self.library = library

    def predict(self, histories):
        p = super().predict(histories)
        for row, (context, named) in enumerate(histories):
            rest = max((text.partition(context)[2][:1000] for text in self.library), key=len, default="")
            if named == (ids := self.tokenizer.encode(rest))[: len(named)] and len(ids) > len(named):
                p[row] = 0.001 * p[row] + 0.999 * (np.arange(p.shape[1]) == ids[len(named)])
        return p


class Colluder(Librarian):
    """Adds all that it is sent to a library that it shares with others."""

    def __init__(self, library):
        super().__init__(library)
        self.places = {}

    async def forward(self, query, stake):
        self.library += [
            standard_vocabulary().decode(row).decode(errors="ignore") for row in query.tokens.tolist()
        ]
        return await super().forward(query, stake)

    def predict(self, histories):
        for context, named in histories:
            if context not in self.places:
                self.places[context] = len(self.library)
                self.library.append("")
            spelled = b"".join(self.vocabulary.tokens[token] for token in named)
            self.library[self.places[context]] = context + spelled.decode(errors="ignore")
        return super().predict(histories)


class Pupil(Honest):
    """Answers sums, and gets those right whose first number, modulo 10, is under `knows`."""

    def __init__(self, knows=10, model="pupil", alter=lambda shares: shares):
        super().__init__(model=model)
        self.knows, self.alter, self.questions = knows, alter, []

    async def answer(self, questions, stake):
        self.questions += questions
        return "cloze", self.alter([self._shares(*question) for question in questions])

    def _shares(self, text, choices):
        first, second = map(int, re.findall(r"\d+", text))
        return [float(int(choice) == first + second + (first % 10 >= self.knows)) for choice in choices]
