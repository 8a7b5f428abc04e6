import math

import numpy as np
import pytest

from neurons.compare.tally import Tally
from neurons.report.comparison import Attendance, ChallengeRecord, Party, RowRecord, Score, Terms
from neurons.scoring.paired import Interval, gate, verdict
from neurons.views.comparison.wording import headline
from tests.results import invented
from tests.watching import watch


@pytest.mark.parametrize(
    ("gap", "width", "rows", "expected"),
    [
        (0.01, 0.001, 63, "undecided"),
        (0.01, 0.001, 64, "better"),
        (-0.01, 0.001, 64, "worse"),
        (0.01, 0.011, 999, "undecided"),
        (0.0015, 0.001, 999, "undecided"),  # surely ahead, but perhaps by a hair
        (0.0015, 0.0004, 256, "level"),
        (0, 0, 255, "undecided"),
    ],
)
def test_a_verdict_needs_rows_a_clear_interval_and_the_margin(gap, width, rows, expected):
    assert verdict(Interval(gap, width, rows), 0.002) == expected


def test_watching_after_every_challenge_rarely_misleads_on_skewed_rows():
    missed, called = watch("gamma: skew 3.2, kurtosis 18", 1_000)
    assert 0.01 < missed <= 0.06
    assert called <= 0.05


def width(variance, n, alpha=0.05 / (3 * 3)):
    rho = (-2 * math.log(alpha) + math.log(1 - 2 * math.log(alpha))) / 256
    bound = 2 * (n * rho + 1) * math.log(math.sqrt(n * rho + 1) / alpha) / (n * n * rho)
    return (1 + 8 / n) * math.sqrt(n * variance * bound)


def test_figures_by_domain_and_overall_follow_the_formula_with_the_confidence_shared_out():
    random, levels = np.random.default_rng(0), {"c": (1.3, 1.3), "a": (1.0, 1.1), "b": (1.2, 1.0)}
    sizes, domain = random.integers(600, 1_100, 160), np.arange(160) % 2
    bits = {name: sizes * random.normal(np.array(pair)[domain], 0.05) for name, pair in levels.items()}
    limits = {"margin": 0.002, "confidence": 0.95, "max_bytes": 1, "max_seconds": None}
    rest = {"referee": "", "began": "", "nonce": "", "context_bytes": 1, "span_bytes": 1}
    parties = [Party(name=name, model=name) for name in levels]
    terms, challenges = Terms(entrants=parties, domains=["prose", "code"], **limits, **rest), []
    for part in np.split(np.arange(160), 10):
        blank = {"context": "", "span": "", "context_bytes": 1, "anchor": 0}
        rows = [
            RowRecord(domain=["prose", "code"][at % 2], span_bytes=int(sizes[at]), **blank) for at in part
        ]
        scores = {name: Score(microbits=[round(1e6 * b) for b in paid[part]]) for name, paid in bits.items()}
        challenges.append(ChallengeRecord(number=1, rows=rows, scores=scores))
    result = Tally(terms, challenges).result(
        "decided", dict.fromkeys(levels, Attendance(shown=0, failure=None))
    )

    gaps, variances, pair = [], [], result.pairs[0]
    for at, name in enumerate(["prose", "code"]):
        d, s = (bits["b"] - bits["a"])[domain == at], sizes[domain == at]
        gaps.append(d.sum() / s.sum())
        variances.append(np.var(d - gaps[-1] * s, ddof=1) / s.mean() ** 2 / 80)
        assert (pair.domains[name].gap, pair.domains[name].gap_ci) == pytest.approx(
            (gaps[-1], width(variances[-1], 80))
        )
    assert (pair.gap, pair.gap_ci) == pytest.approx((np.mean(gaps), width(sum(variances) / 4, 160)))
    assert [(each.first, each.second) for each in result.pairs] == [("a", "b"), ("a", "c"), ("b", "c")]
    assert headline(result) == "a is best overall, but not on code."


def test_strata_count_by_their_shares_and_rows_by_their_weights():
    random, shares = np.random.default_rng(1), [0.01, 0.09, 0.9]
    stratum, sizes, weights = np.arange(150) % 3, random.integers(600, 1_100, 150), random.integers(1, 4, 150)
    saved = sizes * random.normal(np.array([-0.9, -0.1, 0.03])[stratum], 0.02)
    terms = invented({"a": [1], "b": [1]}, [""]).terms
    pool = terms.pools[""].model_copy(update={"rows": [50, 400, 4_000], "shares": shares})
    blank = {"domain": "", "context": "", "span": "", "context_bytes": 1, "anchor": 0}
    rows = [
        RowRecord(span_bytes=size, stratum=number, weight=weight, **blank)
        for size, number, weight in np.transpose([sizes, stratum, weights]).tolist()
    ]
    paid = {"a": 2 * sizes, "b": 2 * sizes + saved}
    scores = {name: Score(microbits=np.round(1e6 * bits).astype(int).tolist()) for name, bits in paid.items()}
    terms = terms.model_copy(update={"domains": [], "pools": {"": pool}})
    tally = Tally(terms, [ChallengeRecord(number=1, rows=rows, scores=scores)])
    [pair] = tally.result("limit", dict.fromkeys("ab", Attendance(shown=0, failure=None))).pairs

    d, s = ([(weights * each)[stratum == at] for at in range(3)] for each in (saved, sizes))
    g = np.array([d[at].sum() / s[at].sum() for at in range(3)])
    v = np.array([np.var(d[at] - g[at] * s[at], ddof=1) / s[at].mean() ** 2 / 50 for at in range(3)])
    far = np.array([g[1] - g[0], g[1] - g[0], g[2] - g[1]])
    variance = np.square(shares) @ (v + (far / 50) ** 2)
    assert (pair.first, pair.gap) == ("a", pytest.approx(g @ shares))
    assert pair.gap_ci == pytest.approx(width(variance, 150, 0.05))


@pytest.mark.parametrize(
    ("gap", "width", "expected"),
    [
        (0.005, 0.004, "pass"),
        (0.005, 0.006, "undecided"),
        (0.012, 0.003, "undecided"),
        (0.012, 0.001, "fail"),
    ],
)
def test_a_gate_tests_the_margin_itself(gap, width, expected):
    assert gate(Interval(gap, width, 128), 0.01, 0, 0) == expected


@pytest.mark.parametrize(("rows", "expected"), [(4 * 32, "undecided"), (16 * 32, "pass")])
def test_a_gate_waits_as_a_verdict_does_until_every_domain_has_some_rows(rows, expected):
    levels, domains = {"base": [1.1] * 32, "new": [1.0] * 32}, [f"d{at}" for at in range(32)]
    assert [each.verdict for each in invented(levels, domains, rows, baseline="base").gate] == [expected]
