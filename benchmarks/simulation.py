"""Interval coverage and the race for the title, among 256 simulated peers asked 20 at a time."""

import argparse
import statistics

from benchmarks.harness import print_table
from tests.simulation import Simulation

RACES = {
    "five copies of the champion take the title within 200 steps": (5, 1.0, 200),
    "five copies of a 5% worse model take it within 200 steps": (5, 1.05, 200),
    "a 2% better model takes it within 100 steps": (1, 0.98, 100),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    seeds = parser.parse_args().seeds
    covered, close, shares, wins = [], 0, [], dict.fromkeys(RACES, 0)
    for seed in range(seeds):
        run = Simulation(seed).settle()
        covered += run.covered()
        close += run.champion_gap() <= 0.02
        if run.board.peers[run.board.champion].title.total > 0.995:
            shares.append(run.champion_share())
        for name, race in RACES.items():
            wins[name] += run.challengers_win(*race)
    rows = [
        ("intervals that cover the truth", f"{statistics.mean(covered):.1%}"),
        ("the champion is within 2% of the true best", f"{close} of {seeds} seeds"),
        ("least title share of a champion of over 100 steps", f"{min(shares):.3f} ({len(shares)} seeds)"),
        *((name, f"{count} of {seeds} seeds") for name, count in wins.items()),
    ]
    print_table(["after 40 answers from every peer", "result"], rows)


if __name__ == "__main__":
    main()
