"""Results made from invented bits, with no model."""

import numpy as np

from neurons.compare.tally import Tally
from neurons.report.comparison import (
    METHOD,
    Attendance,
    ChallengeRecord,
    Party,
    PoolTerms,
    RowRecord,
    Score,
    Terms,
)

SIZE = 1_000


def invented(levels, domains=("prose", "code"), rows=320, noise=None, baseline=None):
    """`levels` gives each entrant's bits per byte in each domain. Its rows lie `noise[name]` to each side."""
    pool = PoolTerms(sources=[], rows=[10**6], shares=[1.0], whole=True, near_copies=0, unanswered=0)
    terms = Terms(
        entrants=[Party(name=name, model=name) for name in levels],
        domains=list(domains),
        method=METHOD,
        baseline=baseline,
        pools=dict.fromkeys(domains, pool),
        **{"margin": 0.002, "confidence": 0.95, "max_bytes": 10**6, "max_seconds": None},
        **{"referee": "5F", "began": "", "nonce": "", "context_bytes": 1, "span_bytes": SIZE},
    )
    blank = {"context": "", "span": "", "context_bytes": 1, "span_bytes": SIZE, "anchor": 0}
    among, side = np.arange(rows) % len(domains), np.where(np.arange(rows) < rows / 2, -1, 1)
    scores = {}
    for name, level in levels.items():
        bpb = np.array(level)[among] + side * (noise or {}).get(name, 0)
        scores[name] = [round(1e6 * SIZE * each) for each in bpb]
    records = [RowRecord(domain=domains[at], **blank) for at in among]
    parts = [slice(start, start + 256) for start in range(0, rows, 256)]
    challenges = [
        ChallengeRecord(
            number=number,
            rows=records[part],
            scores={name: Score(microbits=own[part]) for name, own in scores.items()},
        )
        for number, part in enumerate(parts, 1)
    ]
    tally = Tally(terms, challenges)
    return tally.result("limit", dict.fromkeys(levels, Attendance(shown=rows * SIZE, failure=None)))
