import pytest

from neurons.config.train import TrainSettings
from neurons.training.loop import Schedule, rate_share


@pytest.mark.parametrize(
    ("settings", "max_epochs", "large", "small"),
    [
        ({}, None, [10], [3]),
        ({"epochs": 2}, None, [10, 20], [3, 6]),
        ({"steps": 22}, None, [10, 20, 22], [3, 6, 8]),
        ({"epochs": 1, "round_iterations": 4}, None, [4, 8, 10], [4, 8, 10]),
        ({}, 2, [10, 20], [3, 6]),
        ({"steps": 99}, 1, [10], [3]),
    ],
)
def test_participants_agree_on_the_rounds_whatever_data_they_have(settings, max_epochs, large, small):
    for epoch_steps, expected in ((10, large), (3, small), (0, [0] * len(large))):
        plan = Schedule.make(TrainSettings(**settings), epoch_steps, 10, max_epochs)
        assert [plan.steps_after(done + 1) for done in range(plan.rounds)] == expected


def test_the_rate_rises_in_a_line_and_falls_to_a_tenth():
    shares = [rate_share(step, 104, 0.03) for step in range(1, 105)]
    assert shares[:4] == [0.25, 0.5, 0.75, 1]
    assert shares[3:] == sorted(shares[3:], reverse=True)
    assert (shares[53], shares[-1]) == pytest.approx((0.55, 0.1))


@pytest.mark.parametrize("warmup", [0, 0.05, 1])
def test_a_run_of_one_step_takes_the_peak_rate(warmup):
    assert rate_share(1, 1, warmup) == 1
