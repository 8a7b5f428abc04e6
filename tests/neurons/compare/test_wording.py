import re

import pytest

from neurons.views.comparison.wording import findings, headline
from tests.results import invented


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ((1.1, 1.1), "a is best on this text."),
        ((1.1, 1.0), "a is best overall."),
        ((1.2, 0.9), "a is best overall, but not on code."),
        ((1.0, 1.0), "a and b are level overall."),
    ],
)
def test_the_headline_claims_no_more_than_the_verdicts(second, expected):
    assert headline(invented({"a": (1.0, 1.0), "b": second})) == expected


def test_a_rival_that_beats_the_winner_somewhere_is_named_though_it_is_no_neighbour():
    result = invented({"a": (1.0, 1.0), "b": (1.1, 1.1), "c": (1.5, 0.9)})
    assert "- Best in each domain: prose: a, by 9.1%; code: c, by 10.0%." in str(result).splitlines()


def test_the_text_that_would_settle_a_pair_does_settle_it_and_a_fifth_less_does_not():
    def run(rows):
        return invented({"a": [1.0], "b": [1.01]}, ["law"], rows, {"b": 0.06})

    kilobytes = int(re.search(r"a run on about (\d+) kB of text", " ".join(findings(run(128))))[1])
    verdicts = [run(2 * round(share * kilobytes / 2)).pairs[0].verdict for share in (0.8, 1.02)]
    assert verdicts == ["undecided", "better"]


@pytest.mark.parametrize("count", [6, 30])
def test_only_those_that_can_be_first_are_named_for_it_and_the_conclusion_stays_short(count):
    levels = {f"m{at}": [1 + 0.004 * at] for at in range(count)}
    result = invented(levels, ["law"], noise={"m1": 0.1})
    assert headline(result) == "m0 and m1 are not yet told apart for first place."
    assert len(str(result).splitlines()) <= 4
