"""A validator's peak memory and second start, from a 100 MB corpus to a 1 GB one.

The validator asks only TextCausalLMNext, so it loads no model that would hide what the corpus costs.
It needs about 2.5 GB of temporary disk.
"""

import argparse
import json
import random
import re
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import Spread, data_file, interleave, machine, print_table, ratio
from benchmarks.processes import python, scratch_home, server

SENTENCES_A_DOCUMENT = 8


@dataclass(frozen=True)
class Run:
    seconds_to_ready: float
    peak_mib: float


def write_corpus(path: Path, sentences: list[str], megabytes: int) -> Path:
    dice, size = random.Random(0), 0
    with path.open("w", encoding="utf-8") as file:
        while size < megabytes * 1e6:
            size += file.write(" ".join(dice.choices(sentences, k=SENTENCES_A_DOCUMENT)) + "\n\n")
    return path


def validate(corpus: Path, steps: int) -> Run:
    report = corpus.with_suffix(".json")
    report.unlink(missing_ok=True)
    flags = ["--neuron.rule=next", "--neuron.synapses=next", "--neuron.step_seconds=0", "--neuron.restart"]
    flags += [f"--dataset.path={corpus}", f"--wallet.hotkey={corpus.stem}", f"--report.path={report}"]
    with python("-m", "neurons.cli", "core_validator", *flags) as child:
        while not report.exists() or (latest := json.loads(report.read_bytes()))["step"] < steps:
            if psutil.Process(child.pid).status() == psutil.STATUS_ZOMBIE:
                raise SystemExit("core_validator stopped early.")
            time.sleep(0.05)
        if [peer["status"] for peer in latest["peers"]] != ["ok"]:
            raise SystemExit(f"The peer was not scored: {latest['peers']}")
        return Run(child.seconds, child.peak_mib)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.corpus_size", description=__doc__)
    parser.add_argument("--text", type=data_file, default="prose.txt", help="its sentences fill the corpora")
    parser.add_argument("--megabytes", type=int, nargs=2, default=[100, 1000])
    parser.add_argument("--model", default="EleutherAI/pythia-70m", help="the one peer")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    sentences = re.split(r"(?<=[.!?])\s+", flags.text.read_text(encoding="utf-8").strip())
    print(machine())
    with scratch_home() as folder:
        corpora = {
            f"{size:,} MB": write_corpus(Path(folder, f"{size}.txt"), sentences, size)
            for size in flags.megabytes
        }
        with server(flags.model):
            first = {name: validate(corpus, steps=5) for name, corpus in corpora.items()}
            peaks = {name: run.peak_mib for name, run in first.items()}

            def again(name: str) -> float:
                run = validate(corpora[name], steps=1)
                peaks[name] = max(peaks[name], run.peak_mib)
                return run.seconds_to_ready

            second = interleave({name: partial(again, name) for name in corpora}, flags.rounds)
    small, large = corpora
    rows = [[n, f"{peaks[n]:.0f}", f"{first[n].seconds_to_ready:.1f}", Spread.of(second[n])] for n in corpora]
    indexing = first[large].seconds_to_ready / first[small].seconds_to_ready
    growth = [f"{peaks[large] / peaks[small]:.2f}", f"{indexing:.1f}", ratio(second[large], second[small])]
    print_table(
        ["Corpus", "Peak memory, MiB", "First start, s", "Later starts, s"], [*rows, ["Ratio", *growth]]
    )


if __name__ == "__main__":
    main()
