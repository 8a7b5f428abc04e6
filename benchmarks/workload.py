"""The requests that the speed benchmarks answer, at a validator's default sizes."""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import data_file
from neurons.config.dataset import ValidatorDataset
from neurons.config.validator import StreamSettings
from protocol.vocab.standard import standard_vocabulary

MODELS = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
ROWS, BLOCK = ValidatorDataset().batch_size, ValidatorDataset().block_size
CONTEXT_BYTES, SPAN_BYTES = StreamSettings().context_bytes, StreamSettings().span_bytes


def flags(description, models=MODELS, rounds=5):
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{Path(sys.argv[0]).stem}", description=description
    )
    parser.add_argument("models", nargs="*", default=models, metavar="MODEL", help=" ".join(models))
    parser.add_argument("--text", type=data_file, default="prose.txt", help="UTF-8 text to draw rows from")
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def passages(path: Path, rows: int, characters: int):
    """Evenly spaced through the file, each from the start of a word."""
    text = path.read_text()
    starts = np.linspace(0, len(text) - characters, rows + 2, dtype=int)[1:-1]
    return [text[_cut(text, start) :][:characters] for start in starts]


def token_rows(path: Path, rows=ROWS, block=BLOCK):
    encode = standard_vocabulary().encode
    return np.array([encode(passage)[:block] for passage in passages(path, rows, 12 * block)])


@dataclass(frozen=True)
class Challenge:
    contexts: list[str]
    spans: list[str]

    @classmethod
    def draw(cls, path: Path, rows=ROWS, context_bytes=CONTEXT_BYTES, span_bytes=SPAN_BYTES):
        contexts, spans = [], []
        for passage in passages(path, rows, 2 * (context_bytes + span_bytes)):
            middle = _cut(passage, context_bytes)
            contexts.append(passage[:middle])
            spans.append(passage[middle : _cut(passage, middle + span_bytes)])
        return cls(contexts, spans)

    def targets(self, encode):
        pairs = zip(self.contexts, self.spans, strict=True)
        return [encode(context + span)[len(encode(context)) :] for context, span in pairs]


def _cut(text: str, near: int) -> int:
    found = re.compile(r"(?<=\S)\s").search(text, near, near + 40)
    return found.start() if found else near
