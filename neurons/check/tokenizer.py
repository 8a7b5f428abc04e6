"""Does this model's tokenizer cost it bits? Tried on the challenge's own rows."""

import os
from collections.abc import Iterator, Sequence

from neurons.check.findings import Findings
from neurons.model.tokenizer import Tokenizer
from neurons.sampling.rows import Row
from protocol.vocab.segment import LACKING, LACKING_BITS, SPACE_MARK, Segmenter

SHOWN_CHARS = 12


def check_tokenizer(tokenizer: Tokenizer, rows: Sequence[Row], findings: Findings) -> None:
    size = len(tokenizer.tokens)
    warnings = [*_cutting(tokenizer, rows), *_spelling(tokenizer, rows)]
    findings.figures |= {"tokenizer": tokenizer.kind, "vocabulary": size}
    findings.add("Tokenizer", f"{tokenizer.kind}, {size:,} tokens", warning=" ".join(warnings) or None)


def _cutting(tokenizer: Tokenizer, rows: Sequence[Row]) -> Iterator[str]:
    """What a validator's cut of the spans loses."""
    segmenter, spans = Segmenter(tokenizer.vocabulary), [row.span for row in rows]
    longest = [[piece.token for piece in segmenter.cut(span.encode())] for span in spans]
    lacking = sum(ids.count(LACKING) for ids in longest)
    if tokenizer.vocabulary.undeclared_cut:
        yield (
            "It has no tokenizer.json that validators can run, so they cut text by longest match, which "
            "costs bits. Where the model comes with a fast tokenizer, save it with that."
        )
    if lacking:
        yield (
            f"It cannot spell {lacking:,} of the {len(''.join(spans).encode()):,} bytes scored, and each "
            f"costs {LACKING_BITS:g} bits. A model with a byte-level tokenizer would not pay that."
        )


def _spelling(tokenizer: Tokenizer, rows: Sequence[Row]) -> Iterator[str]:
    """Where the tokenizer's own tokens are not the text."""
    cuts = [(text, tokenizer.encode(text)) for text in (row.context + row.span for row in rows)]
    changed = [(text, tokenizer.decode(ids)) for text, ids in cuts if not tokenizer.spells(ids, text)]
    if changed:
        text, spelled = (each.lstrip(" ") for each in changed[0])
        at = len(os.path.commonprefix([text, spelled]))  # noqa: RUF071 - texts, not paths
        yield (
            f"Its own cut does not spell the text in {len(changed)} of {len(rows)} rows: "
            f"{text[at : at + SHOWN_CHARS]!r} becomes {spelled[at : at + SHOWN_CHARS]!r}. Validators charge "
            "for the true text, in tokens that the model does not expect. Check the tokenizer's normalizer."
        )
    elif any(SPACE_MARK in tokenizer.decode(ids) and SPACE_MARK not in text for text, ids in cuts):
        yield (
            f"Its own cut does not spell the text: with no piece for {SPACE_MARK}, it writes a space as "
            "three byte tokens. The stream scores these as the model writes them; other synapses cannot."
        )
