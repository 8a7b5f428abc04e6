"""The tokenizer behind a corpus of token ids, and the note beside MDS shards that names it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from loguru import logger

from neurons.corpus.document import CUT
from protocol.errors import InputError
from protocol.formats import Format
from protocol.storage import user_path
from protocol.synapse import Vocabulary
from protocol.vocab.standard import standard_vocabulary

STANDARD_NAMES = ("openai-community/gpt2", "gpt2")
NOTE = "logitnet.json"
NOTE_FORMAT = Format(advice="Delete it, and give --dataset.tokenizer.")
PIECE_CHARS = 1 << 16  # a tokenizer needs over 100 bytes of memory for each character
LEAD_CHARS = 64
MAX_CUT_TRIES = 50


@dataclass(frozen=True)
class CorpusTokenizer:
    name: str
    tokens: tuple[bytes, ...]  # a special token has no bytes
    encode_whole: Callable[[str], list[int]]
    eos: int | None

    def encode(self, text: str) -> list[int]:
        """A long text goes in pieces, each led by the end of the last so that it is not taken for a start."""
        ids: list[int] = []
        for start, end in pairwise([0, *self._cuts(text), len(text)]):
            lead = text[max(0, start - LEAD_CHARS) : start]
            ids += self.encode_whole(lead + text[start:end])[len(self.encode_whole(lead)) if lead else 0 :]
        return ids

    def _cuts(self, text: str) -> Iterator[int]:
        """Places about a piece apart that no token reaches across."""
        for start in range(PIECE_CHARS, len(text), PIECE_CHARS):
            for found in islice(CUT.finditer(text, start, start + PIECE_CHARS), MAX_CUT_TRIES):
                at = found.start()
                before = self.encode_whole(text[at - LEAD_CHARS : at])
                if self.encode_whole(text[at - LEAD_CHARS : at + LEAD_CHARS])[: len(before)] == before:
                    yield at
                    break

    @functools.cached_property
    def digest(self) -> str:
        return Vocabulary(self.tokens).digest.hex()

    @functools.cached_property
    def _padding(self) -> list[bytes]:
        """The space that SentencePiece puts before a text, and that BioGPT's kind put after."""
        spelled = b"".join(self.tokens[token] for token in self.encode("a"))
        return list(spelled.partition(b"a")[::2])

    def text(self, ids: Sequence[int]) -> str:
        """A sample may hold several texts with EOS between them, and be cut inside a character."""
        pieces = [bytearray()]
        for token in ids:
            if token == self.eos:
                pieces.append(bytearray())
            else:
                pieces[-1] += self.tokens[token]
        before, after = self._padding
        texts = (piece.removeprefix(before).removesuffix(after) for piece in pieces if piece)
        return b"\n\n".join(texts).decode(errors="ignore")


@functools.cache
def load_codec(name: str | None) -> CorpusTokenizer:
    if name is None or (name in STANDARD_NAMES and not Path(name).is_dir()):
        standard = standard_vocabulary()
        return CorpusTokenizer(STANDARD_NAMES[0], tuple(standard.tokens), standard.encode, standard.eos)
    from neurons.model.transformers.checkpoint import read_tokenizer  # slow: it imports transformers

    tokenizer = read_tokenizer(name, False)
    folder = user_path(name)
    name = str(folder.resolve()) if folder.is_dir() else name
    return CorpusTokenizer(name, tokenizer.tokens, tokenizer.encode, tokenizer.eos)


def note(codec: CorpusTokenizer) -> bytes:
    fields = {"tokenizer": codec.name, "vocab_size": len(codec.tokens), "vocabulary_sha256": codec.digest}
    return NOTE_FORMAT.encode(fields, indent=1)


def codec_for(source: Path, named: str | None) -> CorpusTokenizer:
    """The tokenizer that is recorded in an MDS folder, or else the one that the user named."""
    path = source / NOTE
    if not path.is_file():
        if not named:
            raise InputError(
                f"{source} holds token ids, and does not say whose. Name the tokenizer that wrote them "
                "with --dataset.tokenizer, such as gpt2."
            )
        return load_codec(named)
    name, digest = NOTE_FORMAT.read(path, lambda note: (str(note["tokenizer"]), note["vocabulary_sha256"]))
    advice = f"{source} was tokenised by {name}. Say where that is now with --dataset.tokenizer."
    if named and (codec := load_codec(named)).digest == digest:
        return codec
    try:
        codec = load_codec(name)
    except InputError as error:
        raise InputError(f"{error} {advice}") from error
    if codec.digest != digest:
        raise InputError(f"the vocabulary of {name} has changed. {advice}")
    if named:
        logger.info("{} is decoded with {}, which wrote it, and not with {}.", source, name, named)
    return codec
