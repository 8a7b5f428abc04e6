"""TextCausalLM and TextCausalLMNext, from one pass through the model on the worker's thread."""

from collections.abc import Callable

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from torch import Tensor

from neurons.model.backend import Backend, Places, require_finite
from neurons.server.topk_replies import Chunk, LMAnswer, NextAnswer
from neurons.server.translation import Boundary, Translator
from protocol.synapse import LMReply, Query, Reply, probability
from protocol.vocab.standard import is_standard
from utils.jobs import Job


class Responder:
    def __init__(self, model: Backend) -> None:
        self.model = model
        self.observe: Callable[[str, float], None] = lambda kind, loss: None
        tokenizer = model.tokenizer
        tokens = tokenizer.tokens
        self._translator = (
            None
            if is_standard(tokens, tokenizer.eos)
            else Translator(tokens, tokenizer.eos, tokenizer.encode_bytes, tokenizer.spelling.ends_words)
        )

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
