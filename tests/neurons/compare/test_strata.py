import pytest

from benchmarks import strata
from tests.support import shared


@pytest.mark.slow
def test_a_few_rows_in_another_script_decide_the_winner(monkeypatch):
    prose, other = shared("data/prose.txt").read_text(), strata.kinds()["other scripts"]
    gap, wrong, missed = strata.cell(prose, other, 0.01, 40)
    assert gap < -0.002 and wrong == 0 and missed <= 0.05
    monkeypatch.setattr("neurons.sampling.pools.LEAST_STRATUM", 10**6)
    assert strata.cell(prose, other, 0.01, 40)[1] > 0.2
