"""How much text a corpus holds, and how long it will last a validator."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from neurons.corpus.corpus import Corpus
from neurons.corpus.document import CUT
from neurons.corpus.tokens import CorpusTokenizer
from neurons.sampling.filling import RowRequest
from neurons.sampling.passages import scrap_bytes
from utils.progress import ProgressBar
from utils.shuffle import Epochs

EXACT_BYTES = 16 << 20
MAX_WORD_CHARS = 1 << 18
SAMPLE_CHARS = 4 << 20
SAMPLE_DOCUMENT_CHARS = 1 << 14


@dataclass(frozen=True)
class TokenCount:
    tokens: int
    exact: bool


def count_tokens(corpus: Corpus, codec: CorpusTokenizer) -> TokenCount:
    """A large corpus is estimated from the beginnings of random documents, weighted by their sizes.

    So is one with a word so long that it would take a tokenizer many seconds.
    """
    if corpus.bytes <= EXACT_BYTES and not any(_has_endless_word(document.text) for document in corpus):
        return TokenCount(_count_all(corpus, codec), exact=True)
    tokens, size, read = 0.0, 0, 0
    for document in Epochs(corpus, seed=0, max_epochs=1):
        if head := document.text[:SAMPLE_DOCUMENT_CHARS]:
            tokens += len(codec.encode(head)) * len(document.text) / len(head)
            size += len(document.text.encode())
        if (read := read + len(head)) > SAMPLE_CHARS:
            break
    return TokenCount(round(tokens * corpus.bytes / size), exact=False)


def _has_endless_word(text: str) -> bool:
    starts = range(0, len(text) - MAX_WORD_CHARS, MAX_WORD_CHARS)
    return any(not CUT.search(text, start, start + MAX_WORD_CHARS) for start in starts)


def _count_all(corpus: Corpus, codec: CorpusTokenizer) -> int:
    tokens = 0
    with ProgressBar(len(corpus), quiet=True) as bar:
        for done, document in enumerate(corpus, 1):
            tokens += len(codec.encode(document.text))
            bar.update(done, f"Counting the tokens of document {done:,}/{len(corpus):,}")
    return tokens


def document_sizes(corpus: Corpus, *, prompted: bool = False) -> Counter[int]:
    """How many usable documents have each length in bytes: of all, or of those that answer a prompt."""
    entries = (entry for part in corpus.parts.values() for entry in part.entries())
    return Counter(
        end - start for start, end, prompt, is_short in entries if not is_short and (prompt or not prompted)
    )


def spread(sizes: Counter[int]) -> dict[str, int]:
    lengths = sorted(sizes)
    so_far = np.cumsum([sizes[length] for length in lengths])
    marks = {"min": 0, "p10": 0.1, "median": 0.5, "p90": 0.9, "max": 1}
    return {name: lengths[so_far.searchsorted(share * so_far[-1])] for name, share in marks.items()}


def count_steps(sizes: Counter[int], whole: Counter[int], request: RowRequest, token_bytes: float) -> float:
    """About how often `request` can be filled in an epoch, if no text is in the corpus twice.

    Those of the `sizes` that are `whole` give one row each.
    """
    row_bytes = request.passage_bytes
    passages = whole.total() + sum(
        count * max(1, size // row_bytes + (size % row_bytes >= scrap_bytes(row_bytes)))
        for size, count in (sizes - whole).items()
    )
    mean = sum(size * count for size, count in sizes.items()) / passages
    # A token row wastes a part of the last passage that it draws on.
    per_token_row = max(1, request.row_tokens * token_bytes / mean + 1 / 3)
    return passages / (request.span_rows + request.token_rows * per_token_row)
