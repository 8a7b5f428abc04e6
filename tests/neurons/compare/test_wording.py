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
        ((1.0, 1.0), "a and b are not yet told apart."),
    ],
)
def test_the_headline_claims_no_more_than_the_verdicts(second, expected):
    assert headline(invented({"a": (1.0, 1.0), "b": second})) == expected


def test_a_rival_that_beats_the_winner_somewhere_is_named_though_it_is_no_neighbour():
    result = invented({"a": (1.0, 1.0), "b": (1.1, 1.1), "c": (1.5, 0.9)})
    assert "- On code, c is better than a, by 0.1000 ± 0.0000 bits per byte." in str(result).splitlines()


def test_the_text_that_would_settle_a_pair_does_settle_it_and_a_fifth_less_does_not():
    def run(rows):
        return invented({"a": [1.0], "b": [1.01]}, ["law"], rows, {"b": 0.04})

    kilobytes = int(re.search(r"a run on about (\d+) kB of text", next(findings(run(64))))[1])
    verdicts = [run(2 * round(share * kilobytes / 2)).pairs[0].verdict for share in (0.8, 1.02)]
    assert verdicts == ["undecided", "better"]
