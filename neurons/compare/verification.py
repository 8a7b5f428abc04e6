"""Checking a result: its record is whole and signed, and its figures follow from it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from neurons.compare.result import Result, anchors, names_apart, signed_text, statement
from neurons.compare.tally import Tally
from neurons.config.dataset import DomainDataset
from neurons.corpus.corpus import open_corpus
from neurons.report.comparison import ANCHOR_BITS, Party, RowRecord, has_failed, open_questions
from protocol.errors import InputError
from protocol.identity import verify
from protocol.rpc.receipts import sha256


class Unsound(Exception):
    """A result that does not hold. The message is the reason."""


def check_result(result: Result) -> None:
    """The referee's signature comes last, so that an edit is named, and one that was signed anew is found."""
    _check_record(result)
    for party in result.terms.entrants:
        _check_entrant(result, party)
    _check_figures(result)
    if not verify(result.terms.referee, signed_text(result), bytes.fromhex(result.signature)):
        raise Unsound("it is not what the referee signed.")


def check_text(result: Result, dataset: DomainDataset) -> None:
    """Every row must stand in the text: in its own domain's, where domains are given."""
    rows, given = [row for challenge in result.challenges for row in challenge.rows], dataset.by_domain()
    if dataset.domains and set(given) != set(result.terms.domains):
        names = ", ".join(result.terms.domains)
        raise InputError(
            f"the result's domains are {names}."
            if names
            else "the result has no domains. Use --dataset.path."
        )
    for domain, settings in given.items():
        wanted = [row for row in rows if domain in ("", row.domain)]
        if missing := len(wanted) - len(find_rows(wanted, _documents(settings, result.terms.domains))):
            place = " ".join(map(str, settings.path))
            raise Unsound(f"{missing:,} of {len(wanted):,} rows are not in {place}.")


def _documents(dataset: DomainDataset, domains: list[str]) -> Iterator[str]:
    """The text is read as the comparison read it, and a domain's folder gives source code too."""
    if domains and not dataset.domains:
        dataset = dataset.model_copy(update={"domains": [f"{domains[0]}={dataset.path[0]}"]})
    return (document.text for document in open_corpus(dataset))


def _check_record(result: Result) -> None:
    terms = result.terms
    if result.id != terms.id.hex():
        raise Unsound("its terms have been changed: the entrants, domains, margin, confidence or limits.")
    names = [party.name for party in terms.entrants]
    if names != names_apart(terms.entrants):
        raise Unsound("it calls an entrant by another name than that of its model.")
    if len(set(terms.domains)) < len(terms.domains):
        raise Unsound("its terms name a domain twice.")
    if sorted(names) != sorted(entrant.name for entrant in result.entrants):
        raise Unsound("its entrants are not those of its terms.")
    seen = set()
    for due, challenge in enumerate(result.challenges, 1):
        if challenge.number != due:
            repeated = 0 < challenge.number < due
            raise Unsound(
                f"challenge {challenge.number} was run twice." if repeated else f"challenge {due} is missing."
            )
        for row in challenge.rows:
            if row.domain not in (terms.domains or [""]):
                raise Unsound(f"challenge {due} has a row of a domain that its terms do not name.")
            if (row.context, row.span) in seen:
                raise Unsound(f"challenge {due} has a row that was run twice.")
            seen.add((row.context, row.span))
        for name, score in challenge.scores.items():
            if name not in names or len(score.microbits) != len(challenge.rows):
                raise Unsound(f"the scores of challenge {due} do not match its entrants and rows.")


def _check_entrant(result: Result, party: Party) -> None:
    entrant = result.entrant(party.name)
    answered = [challenge for challenge in result.challenges if party.name in challenge.scores]
    if answered != result.challenges[: None if entrant.failure is None else len(answered)]:
        raise Unsound(f"a challenge of {party.name} is missing.")
    shown = sum(row.context_bytes + row.span_bytes for challenge in answered for row in challenge.rows)
    if not shown <= entrant.shown <= result.terms.max_bytes:
        raise Unsound(f"the bytes shown to {party.name} do not fit its challenges and the limit.")
    if not party.signs:
        return
    for challenge in answered:
        score = challenge.scores[party.name]
        signed = statement(result.terms, party, challenge.number, challenge.rows, score)
        if not verify(signed.server, signed.text(), bytes.fromhex(score.signature or "")):
            raise Unsound(f"challenge {challenge.number} is not what {party.name} signed.")
        if score.series != answered[0].scores[party.name].series:
            raise Unsound(f"the challenges of {party.name} come from more than one run.")


def _check_figures(result: Result) -> None:
    tally = Tally(result.terms)
    for challenge in result.challenges:
        tally.add(challenge)
    counted = tally.result(result.stopped, {entrant.name: entrant for entrant in result.entrants})
    record = {"terms", "challenges", "signature"}
    for place, stated, right in _differences(
        "", result.model_dump(exclude=record), counted.model_dump(exclude=record)
    ):
        raise Unsound(f"{place} is {stated!r:.80}, but its record gives {right!r:.80}.")
    if result.stopped == "decided" and (has_failed(counted) or open_questions(counted)):
        raise Unsound("it says that it had decided, and it had not.")


def _differences(place: str, stated: Any, right: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(right, dict) and stated.keys() != right.keys():
        yield place, list(stated), list(right)
    elif isinstance(right, dict):
        for key in right:
            yield from _differences(f"{place}.{key}".lstrip("."), stated[key], right[key])
    elif isinstance(right, list) and len(stated) != len(right):
        yield f"the number of {place}", len(stated), len(right)
    elif isinstance(right, list):
        for at, pair in enumerate(zip(stated, right, strict=True)):
            yield from _differences(f"{place}[{at}]", *pair)
    elif isinstance(right, float) and isinstance(stated, float):
        # Two machines' sums may differ in the last places.
        if not math.isclose(stated, right, rel_tol=1e-6, abs_tol=1e-8):
            yield place, stated, right
    elif stated != right:
        yield place, stated, right


def find_rows(rows: Collection[RowRecord], documents: Iterable[str]) -> dict[RowRecord, tuple[bytes, bytes]]:
    """The context and span of each row that stands in one of the documents."""
    by_anchor = defaultdict(list)
    for row in rows:
        by_anchor[row.anchor].append(row)
    wanted, found = np.zeros(1 << ANCHOR_BITS, bool), {}
    wanted[list(by_anchor)] = True
    for text in map(str.encode, documents):
        marks = anchors(text)
        for start in np.flatnonzero(wanted[marks]).tolist():
            for row in by_anchor[int(marks[start])]:
                middle = start + row.context_bytes
                context, span = text[start:middle], text[middle : middle + row.span_bytes]
                if (sha256(context), sha256(span)) == (row.context, row.span):
                    found[row] = context, span
        if len(found) == len(rows):
            break
    return found
