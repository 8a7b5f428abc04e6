"""A few seeds of the simulation; benchmarks/simulation.py runs a hundred."""

import numpy as np
import pytest

from tests import simulation
from tests.simulation import HOLDER_BPB, TWIN, Model, Simulation

pytestmark = pytest.mark.slow


def test_copies_and_an_equal_stranger_duel_and_do_not_take_the_title():
    for race in (simulation.copies, simulation.equal_stranger):
        runs = [Simulation(seed) for seed in range(2)]
        assert [race(run, 600) for run in runs] == [None, None]
        assert all(run.board.title.results for run in runs)


def test_a_model_that_is_worse_because_of_rare_rows_is_kept_out_by_the_wait(monkeypatch):
    def wins():
        return sum(bool(simulation.worse_on_rare_rows(Simulation(seed), 40)) for seed in range(20))

    assert wins() == 0
    monkeypatch.setattr("neurons.validator.title.SAFE_LEAD", 0)
    assert wins() >= 5


def test_a_slightly_better_model_takes_the_title_whatever_the_champion_does():
    for seed in range(3):
        assert simulation.better_relative(Simulation(seed))
        assert simulation.better_relative(simulation.aborting(Simulation(seed), 0.15, 0.5))
        assert simulation.better_stranger(Simulation(seed), puppets=5)


def test_being_busy_keeps_neither_the_seat_nor_the_title_from_a_better_model():
    for seed in range(3):
        assert simulation.past_busy_copies(Simulation(seed))
        for tactic in (simulation.refusing, simulation.hiding):
            beaten, _, _ = simulation.defence(tactic(Simulation(seed)), 500)
            assert beaten


def test_intervals_cover_the_truth_for_the_references_twin_too():
    runs = [Simulation(seed) for seed in range(150)]
    for run in runs:
        run.models["twin"] = TWIN
        run.run(10)
    for peer in ("holder", "twin"):
        assert 0.9 <= np.mean([run.covered[peer][-1] for run in runs]) <= 0.99


def test_a_change_like_that_from_distilgpt2_to_gpt2_is_marked_until_the_average_has_caught_up():
    for seed in range(5):
        run = Simulation(seed)
        peer = run.board.peers["holder"]

        def marks(steps, run=run, peer=peer):
            return [run.step() or peer.changed for _ in range(steps)]

        assert not any(marks(100))
        run.models["holder"] = Model(HOLDER_BPB - 0.074)
        assert all(marks(20)[6:])
        assert not marks(60)[-1]
