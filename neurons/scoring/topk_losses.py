"""Losses, in nats, of checked TextCausalLMNext and TextCausalLM replies."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from protocol.synapse import STANDARD_VOCAB_SIZE, LMReply, NextReply, Reply, probability

EPSILON = 1e-4
NAN_LOSS = 20.0
LOSSES = ("nLoss", "nvLoss", "sLoss", "vLoss")


@dataclass(frozen=True)
class ForwardScore:
    losses: dict[str, float]  # those of LOSSES that were asked
    next_token: NDArray[np.float64] | None  # [rows], the probabilities behind nvLoss
    seconds: float


def score_reply(
    reply: Reply, sent: NDArray[np.integer], held: NDArray[np.integer], seconds: float
) -> ForwardScore:
    """`sent` [rows, positions] went to the peer, and `held` [rows, validation_len] follows it."""
    losses: dict[str, float] = {}
    first = None
    if reply.next is not None:
        first, phrase = next_probabilities(reply.next, held)
        losses |= {"nLoss": loss(phrase), "nvLoss": loss(first)}
    if reply.lm is not None:
        truth = lm_probabilities(reply.lm, np.concatenate([sent[:, 1:], held[:, :1]], axis=1))
        losses["vLoss"] = loss(truth[:, -1])
        if truth.shape[1] > 1:
            losses["sLoss"] = loss(truth[:, :-1])
    return ForwardScore(losses, first, seconds)


def loss(probabilities: NDArray[np.float64]) -> float:
    return float(-np.log(probabilities).mean())


def next_probabilities(
    reply: NextReply, held: NDArray[np.integer]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For each row, the probability of the true next token, and that of a prefix of `held`."""
    starts, lengths = reply.starts, reply.lengths
    first = reply.tokens[starts] == held[:, :1]
    prefix = first & (lengths <= held.shape[1])
    for place in range(1, held.shape[1]):
        rows, columns = np.nonzero(prefix & (lengths > place))
        if not len(rows):
            break
        prefix[rows, columns] = reply.tokens[starts[rows, columns] + place] == held[rows, place]
    return _probability(reply.probabilities, first), _probability(reply.probabilities, prefix)


def lm_probabilities(reply: LMReply, answers: NDArray[np.integer]) -> NDArray[np.float64]:
    """The probability of each of `answers` [rows, positions]."""
    return _probability(reply.probabilities, reply.tokens == answers.astype(np.uint16)[..., None])


def _probability(listed: NDArray[np.float32], right: NDArray[np.bool_]) -> NDArray[np.float64]:
    return (1 - EPSILON) * probability(listed, right) + EPSILON / STANDARD_VOCAB_SIZE
