"""Checking a result: its record is whole and signed, and its figures follow from it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from neurons.compare.result import Result, anchors, names_apart, receipt_text, row_record, signed_text
from neurons.compare.tally import Tally
from neurons.config.dataset import DomainDataset, as_typed
from neurons.corpus.corpus import Corpus, open_corpus
from neurons.report.comparison import (
    ANCHOR_BITS,
    METHOD,
    ChallengeRecord,
    Party,
    QuizRecord,
    RowRecord,
    Stored,
    Terms,
)
from neurons.report.standings import Standings
from neurons.sampling.row import longest_span, response_row, responses
from protocol.errors import InputError
from protocol.identity import verify
from protocol.rpc.receipts import sha256


class Unsound(Exception):
    """A result that does not hold. The message is the reason."""


def check_result(result: Result) -> None:
    """The referee's signature comes last, so that an edit is named, and one that was signed anew is found."""
    _check_terms(result)
    _check_challenges(result)
    _check_quizzes(result)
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
        wanted, corpus = (
            [row for row in rows if domain in ("", row.domain)],
            _corpus(settings, result.terms.domains),
        )
        texts = [row for row in wanted if row.kind != "answer"]
        answers = {(row.context, row.span, row.weight) for row in wanted if row.kind == "answer"}
        missing = len(texts) - len(find_rows(texts, (document.text for document in corpus)))
        if missing := missing + len(answers.difference(_answers(corpus, result.terms) if answers else ())):
            place = " ".join(map(as_typed, settings.path))
            raise Unsound(f"{missing:,} of {len(wanted):,} rows are not in {place}.")


def _corpus(dataset: DomainDataset, domains: list[str]) -> Corpus:
    """The text is read as the comparison read it, and a domain's folder gives source code too."""
    if domains and not dataset.domains:
        dataset = dataset.model_copy(update={"domains": [f"{domains[0]}={dataset.path[0]}"]})
    return open_corpus(dataset)


def _answers(corpus: Corpus, terms: Terms) -> Iterator[tuple[str, str, int]]:
    """Every row that a conversation could have given, by its hashes and its weight."""
    for document in (document for document in corpus if document.turns):
        for start in (starts := responses(document)):
            row = row_record(
                response_row(document, start, terms.prompt_bytes, longest_span(terms.span_bytes))
            )
            yield row.context, row.span, len(starts)


def _check_terms(result: Result) -> None:
    terms = result.terms
    if result.id != terms.id.hex():
        raise Unsound(
            "its terms have been changed: the entrants, domains, strata, margin, confidence or limits."
        )
    names = [party.name for party in terms.entrants]
    if names != names_apart(terms.entrants):
        raise Unsound("it calls an entrant by another name than that of its model.")
    if len(set(terms.domains)) < len(terms.domains):
        raise Unsound("its terms name a domain twice.")
    if sorted(names) != sorted(entrant.name for entrant in result.entrants) or terms.baseline not in (
        None,
        *names,
    ):
        raise Unsound("its entrants are not those of its terms.")
    shares_hold = all(
        len(p.rows) == len(p.shares) and math.isclose(sum(p.shares), 1) for p in terms.pools.values()
    )
    if not shares_hold or (terms.pools and list(terms.pools) != (terms.domains or [""])):
        raise Unsound("the strata of its terms do not make up its domains.")


def _check_numbers(kind: str, records: Sequence[ChallengeRecord | QuizRecord]) -> None:
    for due, record in enumerate(records, 1):
        if 0 < record.number < due:
            raise Unsound(f"{kind} {record.number} was run twice.")
        if record.number != due:
            raise Unsound(f"{kind} {due} is missing.")


def _check_challenges(result: Result) -> None:
    terms, seen, names = result.terms, set(), {party.name for party in result.terms.entrants}
    _check_numbers("challenge", result.challenges)
    for challenge in result.challenges:
        for row in challenge.rows:
            if row.domain not in (terms.domains or [""]) or not terms.has_text:
                raise Unsound(
                    f"challenge {challenge.number} has a row of a domain that its terms do not name."
                )
            if row.stratum >= (len(terms.pools[row.domain].shares) if terms.pools else 1):
                raise Unsound(
                    f"challenge {challenge.number} has a row of a stratum that its terms do not name."
                )
            if (row.context, row.span) in seen:
                raise Unsound(f"challenge {challenge.number} has a row that was run twice.")
            seen.add((row.context, row.span))
        for name, score in challenge.scores.items():
            if name not in names or len(score.microbits) != len(challenge.rows):
                raise Unsound(
                    f"the scores of challenge {challenge.number} do not match its entrants and rows."
                )


def _check_quizzes(result: Result) -> None:
    seen, names = set(), {party.name for party in result.terms.entrants}
    _check_numbers("quiz", result.quizzes)
    for quiz in result.quizzes:
        for question in quiz.questions:
            if not result.terms.quiz or question.subject not in result.terms.quiz.subjects:
                raise Unsound(f"quiz {quiz.number} has a question of a subject that its terms do not name.")
            if question.question in seen or question.answer >= question.choices:
                raise Unsound(
                    f"quiz {quiz.number} has a question that was asked twice, or has no right answer."
                )
            seen.add(question.question)
        for name, sheet in quiz.sheets.items():
            if name not in names or list(map(len, sheet.shares)) != [each.choices for each in quiz.questions]:
                raise Unsound(f"the replies to quiz {quiz.number} do not match its entrants and questions.")


def _check_entrant(result: Result, party: Party) -> None:
    entrant, shown = result.entrant(party.name), 0
    scores = [(each, each.scores.get(party.name)) for each in result.challenges]
    sheets = [(each, each.sheets.get(party.name)) for each in result.quizzes]
    for kind, replies in (("challenge", scores), ("quiz", sheets)):
        answered = [(record, own) for record, own in replies if own]
        if answered != replies[: None if entrant.failure is None else len(answered)]:
            raise Unsound(f"a {kind} of {party.name} is missing.")
        for record, own in answered:
            shown += _size(record)
            text, signature = (
                receipt_text(result.terms, party, record, own),
                bytes.fromhex(own.signature or ""),
            )
            if party.signs and not verify(party.hotkey or "", text, signature):
                raise Unsound(f"{kind} {record.number} is not what {party.name} signed.")
            if own.series != answered[0][1].series:
                raise Unsound(f"the {kind}s of {party.name} come from more than one run.")
    if not shown <= entrant.shown <= result.terms.max_bytes:
        raise Unsound(f"the bytes shown to {party.name} do not fit its challenges and the limit.")


def _size(record: ChallengeRecord | QuizRecord) -> int:
    if isinstance(record, QuizRecord):
        return sum(question.bytes for question in record.questions)
    return sum(row.context_bytes + row.span_bytes for row in record.rows)


def _check_figures(result: Result) -> None:
    tally = Tally(result.terms, result.challenges, result.quizzes)
    counted = tally.result(result.stopped, {entrant.name: entrant for entrant in result.entrants})
    record = {"terms", "challenges", "quizzes", "signature", "limit"}
    for name in sorted(_stated_fields(result, result.terms) - record):
        for place, stated, right in _differences(
            name, getattr(result, name), getattr(counted, name), result.terms
        ):
            raise Unsound(f"{place} is {stated!r:.80}, but its record gives {right!r:.80}.")
    standings = Standings(counted)
    if result.stopped == "decided" and (standings.has_failed or standings.open):
        raise Unsound("it says that it had decided, and it had not.")


def _stated_fields(part: Stored, terms: Terms) -> set[str]:
    return set(type(part).model_fields) if terms.method == METHOD else part.model_fields_set


def _differences(place: str, stated: Any, right: Any, terms: Terms) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(right, Stored) and isinstance(stated, Stored):
        names = [name for name in type(stated).model_fields if name in _stated_fields(stated, terms)]
        stated, right = ({name: getattr(each, name) for name in names} for each in (stated, right))
    if isinstance(right, dict) and stated.keys() != right.keys():
        yield place, list(stated), list(right)
    elif isinstance(right, dict):
        for key in right:
            yield from _differences(f"{place}.{key}", stated[key], right[key], terms)
    elif isinstance(right, list) and len(stated) != len(right):
        yield f"the number of {place}", len(stated), len(right)
    elif isinstance(right, list):
        for at, (own, counted) in enumerate(zip(stated, right, strict=True)):
            yield from _differences(f"{place}[{at}]", own, counted, terms)
    elif isinstance(right, float) and isinstance(stated, float):
        # Two machines' sums may differ in the last places, and the root of a variance near 0 magnifies that.
        if not math.isclose(stated, right, rel_tol=1e-6, abs_tol=1e-6):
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
