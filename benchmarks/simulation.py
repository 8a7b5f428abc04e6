"""Races for the title, what a champion gains by aborting, and how often the intervals cover the truth."""

import argparse
import functools
import statistics
import sys

from benchmarks.harness import print_table
from tests import simulation
from tests.simulation import Simulation

RACES = {
    "five copies, within 2,000 steps": simulation.copies,
    "an equally good stranger, within 2,000": simulation.equal_stranger,
    "a relative that is worse because of 1% of the rows, within 2,000": simulation.worse_on_rare_rows,
    "a relative 0.005 better, within 300": simulation.better_relative,
    "the same, beside five copies that refuse to duel": simulation.past_busy_copies,
    "a stranger 0.02 better among 50 rivals, within 150": simulation.better_stranger,
    "the same, when 5 rivals are the champion's puppets": functools.partial(
        simulation.better_stranger, puppets=5
    ),
}
ABORTS = {
    "never aborts": lambda run: run,
    "breaks off its worst 15% half way": functools.partial(simulation.aborting, rate=0.15, share=0.5),
    "breaks off 15% at the first token": functools.partial(simulation.aborting, rate=0.15, share=0),
    "is busy as often as the title allows": simulation.refusing,
    "is busy whenever it holds the title": simulation.hiding,
}
ABORT_STEPS = 500


def races(seeds):
    rows, covered = [], {"the reference's twin": [], "the other peers": []}
    for name, race in RACES.items():
        wins = []
        for seed in range(seeds):
            run = Simulation(seed)
            wins += filter(None, [race(run)])
            covered["the reference's twin"] += run.covered.pop("twin", [])
            covered["the other peers"] += [held for looks in run.covered.values() for held in looks]
        rows.append((name, f"{len(wins)} of {seeds}", f"{statistics.median(wins):g}" if wins else "-"))
        print(*rows[-1], sep=": ", file=sys.stderr)  # the whole takes minutes
    print_table(["the title goes to", "seeds", "median steps"], rows)
    rows = [(name, f"{statistics.mean(looks):.1%}", f"{len(looks):,}") for name, looks in covered.items()]
    print_table(["bpb ± bpb_ci covers the truth, for", "share", "looks"], rows)


def aborts(seeds):
    rows = []
    for name, tactic in ABORTS.items():
        runs = [simulation.defence(tactic(Simulation(seed)), ABORT_STEPS) for seed in range(seeds)]
        beaten, held, earned = zip(*runs, strict=True)
        rows.append((name, f"{sum(beaten)} of {seeds}", _mean(held, ".0f"), _mean(earned, ".3f")))
    header = f"for {ABORT_STEPS} steps against a relative 0.005 better, a champion that"
    print_table([header, "is beaten", "steps with the title", "mean weight"], rows)


def _mean(values, spec):
    error = 1.96 * statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):{spec}} ± {error:{spec}}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    seeds = max(2, parser.parse_args().seeds)
    races(seeds)
    aborts(seeds)


if __name__ == "__main__":
    main()
