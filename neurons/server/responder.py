"""TextCausalLM and TextCausalLMNext, from one pass through the model on the worker's thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from torch import Tensor

from neurons.model.backend import Backend, Places, require_finite
from neurons.server.translation import NO_TOKEN, Boundary, Phrasebook, Translator
from protocol.synapse import STANDARD_VOCAB_SIZE, LMReply, NextReply, Query, Reply, probability
from protocol.vocab.standard import is_standard
from utils.jobs import Job


@dataclass(frozen=True)
class Chunk:
    places: Places  # [n]
    probabilities: Tensor  # [n, the server's vocabulary]
    phrasebook: Phrasebook | None  # None where the server's vocabulary is the standard one


class Responder:
    def __init__(self, model: Backend) -> None:
        self.model = model
        self.observe: Callable[[str, float], None] = lambda kind, loss: None

    def prepare(self) -> None:
        """Do now what the first query would have to. Raises InputError without the standard vocabulary."""
        _ = self._translator

    @cached_property
    def _translator(self) -> Translator | None:
        own = self.model.tokenizer
        if is_standard(own.tokens, own.eos):
            return None
        return Translator(own.tokens, own.eos, own.encode_bytes, own.spelling.ends_words)

    def forward(self, query: Query) -> Job[Reply]:
        rows, sources, seen = yield from self._translate(query.tokens)
        keeps = [len(row) if query.lm_topk else 1 for row in rows]
        inputs = np.concatenate([row[-keep:] for row, keep in zip(rows, keeps, strict=True)])
        lasts = np.cumsum(keeps) - 1
        following = torch.from_numpy(np.roll(inputs, -1))
        native = np.empty(len(inputs), np.float32)
        next_answer = NextAnswer(lasts, query.next_topk) if query.next_topk else None
        lm_answer = LMAnswer(sources, seen, query.lm_topk) if query.lm_topk else None

        def use(places: Places, logits: Tensor) -> None:
            probabilities = torch.softmax(logits, -1, out=logits if logits.is_contiguous() else None)
            chosen = probabilities.gather(1, following[places, None].to(logits.device))[:, 0]
            require_finite(chosen)  # one bad logit spoils its whole row
            native[places] = chosen.cpu().numpy()
            for chunk in self._chunks(places, probabilities, inputs[places]):
                for answer in (next_answer, lm_answer):
                    if answer:
                        answer.add(chunk)

        yield from self.model.predict(rows, keeps, use)
        # A row's next token is predicted from a whole window, however the rest of it slid.
        slid = [at for at, keep in enumerate(keeps) if keep > 1 and len(rows[at]) > self.model.window]
        yield from self.model.predict(
            [rows[at] for at in slid], [1] * len(slid), lambda at, logits: use(lasts[slid][at], logits)
        )
        reply = Reply(next_answer.reply() if next_answer else None, lm_answer.reply() if lm_answer else None)
        if reply.lm:
            self._report_losses(np.delete(native, lasts), reply.lm, query.tokens)
        return reply

    def _translate(self, tokens: NDArray[np.integer]) -> Job[tuple[list[list[int]], Places, list[bytes]]]:
        """The model's rows; and for each standard position, its prediction's place and the bytes since."""
        rows: list[list[int]] = []
        sources, seen = [], []
        start = 0
        for standard in tokens.tolist():
            if self._translator:
                ids, boundaries = self._translator.translate(standard)
            else:
                ids, boundaries = standard, [Boundary(at + 1, b"") for at in range(len(standard))]
            rows.append(self.model.begin(ids))
            lead = len(rows[-1]) - len(ids)
            sources.append([start + lead + b.known - 1 if lead + b.known else -1 for b in boundaries])
            seen += [boundary.seen for boundary in boundaries]
            start += len(rows[-1])
            if len(rows) % 16 == 0:
                yield
        return rows, np.array(sources), seen

    def _chunks(self, places: Places, probabilities: Tensor, inputs: NDArray[np.int64]) -> list[Chunk]:
        """The predictions, split by the phrasebook that each needs."""
        translator = self._translator
        if translator is None or len(translator.phrasebooks) == 1:
            return [Chunk(places, probabilities, translator.phrasebooks[0] if translator else None)]
        books = np.array([translator.phrasebook_after(token) for token in inputs])
        return [
            Chunk(places[books == book], probabilities[books == book], translator.phrasebooks[book])
            for book in np.unique(books)
        ]

    def _report_losses(
        self, native: NDArray[np.float32], reply: LMReply, tokens: NDArray[np.integer]
    ) -> None:
        """`native` holds the probability that the model gave each of its own tokens."""
        if tokens.shape[1] == 1 or not len(native):
            return
        right = reply.tokens[:, :-1] == tokens[:, 1:, None].astype(np.uint16)
        translated = probability(reply.probabilities[:, :-1], right)
        own, standard = (-np.log(np.maximum(p, 1e-30)).mean() for p in (native, translated))
        logger.info(
            f"TextCausalLM, {len(tokens)} rows: native loss {own:.3f}, translated loss {standard:.3f}"
        )
        self.observe("native", own)
        self.observe("translated", standard)


class NextAnswer:
    """A TextCausalLMNext reply in the making. `lasts` holds the place of each row's last prediction."""

    def __init__(self, lasts: Places, k: int) -> None:
        self._lasts = lasts
        self._k = k
        self._rows: dict[int, tuple[NDArray[np.float32], NDArray[np.uint8], NDArray[np.uint16]]] = {}

    def add(self, chunk: Chunk) -> None:
        found = np.flatnonzero(np.isin(chunk.places, self._lasts))
        if not len(found):
            return
        probabilities, book = chunk.probabilities[found], chunk.phrasebook
        if book is None:
            values, ids = top_k(probabilities[:, :STANDARD_VOCAB_SIZE], self._k)
        else:
            probabilities[:, np.flatnonzero(book.lengths == 0)] = -1
            values, ids = top_k(probabilities, min(self._k, int(np.count_nonzero(book.lengths))))
        rows = np.searchsorted(self._lasts, chunk.places[found]).tolist()
        for row, top, own in zip(rows, values.cpu().numpy(), ids.cpu().numpy(), strict=True):
            if book is None:
                self._rows[row] = top, np.ones(len(own), np.uint8), own.astype(np.uint16)
            else:
                self._rows[row] = top, book.lengths[own], book.join(own)

    def reply(self) -> NextReply:
        probabilities, lengths, tokens = zip(
            *(self._rows[row] for row in range(len(self._lasts))), strict=True
        )
        return NextReply(np.stack(probabilities), np.stack(lengths), np.concatenate(tokens))


class LMAnswer:
    """A TextCausalLM reply in the making. A position reads its place in `sources`, given bytes `seen`.

    A source of -1 is a position before the model's first prediction: it lists nothing, which is uniform.
    """

    def __init__(self, sources: Places, seen: Sequence[bytes], k: int) -> None:
        self._shape = (*sources.shape, k)
        self._readers: dict[int, list[int]] = {}
        for position, place in enumerate(sources.ravel().tolist()):
            self._readers.setdefault(place, []).append(position)
        self._seen = seen
        self._k = k
        self._probabilities = np.zeros((sources.size, k), np.float32)
        self._tokens = np.zeros((sources.size, k), np.uint16)

    def add(self, chunk: Chunk) -> None:
        probabilities, book = chunk.probabilities, chunk.phrasebook
        standard = probabilities
        if book is not None:
            first = torch.from_numpy(book.first).to(probabilities.device).expand_as(probabilities)
            standard = probabilities.new_zeros(len(probabilities), NO_TOKEN + 1).scatter_add_(
                1, first, probabilities
            )
        values, ids = (part.cpu().numpy() for part in top_k(standard[:, :STANDARD_VOCAB_SIZE], self._k))
        for at, place in enumerate(chunk.places.tolist()):
            for position in self._readers.get(place, ()):
                seen = self._seen[position]
                if not (book and seen and self._condition(position, probabilities[at], book, seen)):
                    self._probabilities[position], self._tokens[position] = values[at], ids[at]

    def _condition(self, position: int, probabilities: Tensor, book: Phrasebook, seen: bytes) -> bool:
        """Share the mass among the tokens that go on past `seen`. False if the vocabulary has none."""
        rest = book.continuations(seen)
        mass = np.bincount(rest.groups, probabilities[rest.candidates].cpu().numpy())
        if not mass.sum() > 0:
            return False
        top = np.argsort(mass)[-self._k :]
        self._probabilities[position, : len(top)] = mass[top] / mass.sum()
        self._tokens[position, : len(top)] = rest.following[top]
        return True

    def reply(self) -> LMReply:
        return LMReply(self._probabilities.reshape(self._shape), self._tokens.reshape(self._shape))


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Values and their columns, both [rows, k].

    On a CPU it takes two stages: the k largest values lie in the k groups with the largest maxima.
    """
    rows, columns = values.shape
    size = int((columns / k) ** 0.5)
    if values.device.type != "cpu" or size < 3:
        chosen = _select(values, k)
        return values.gather(1, chosen), chosen
    # Group g is columns g, g + count, g + 2·count..., so that the maxima are taken a vector at a time.
    count = columns // size
    groups = _select(values[:, : size * count].unflatten(1, (size, count)).amax(1), k)
    members = (groups[:, None] + count * torch.arange(size)[:, None]).flatten(1)
    members = torch.cat([members, torch.arange(size * count, columns).expand(rows, -1)], 1)
    finalists = values.gather(1, members)
    chosen = _select(finalists, k)
    return finalists.gather(1, chosen), members.gather(1, chosen)


def _select(values: Tensor, k: int) -> Tensor:
    # numpy selects with vector instructions but on one thread; torch, the other way round.
    if values.device.type == "cpu" and torch.get_num_threads() <= 4:
        return torch.from_numpy(np.argpartition(values.numpy(), -k, axis=1)[:, -k:])
    return values.topk(k, sorted=False).indices
