"""A validator's peak memory and second start, from a 100 MB corpus to a 1 GB one.

The validator asks only TextCausalLMNext, so it loads no model that would hide what the corpus costs.
It needs about 2.5 GB of temporary disk.
"""

import argparse
import contextlib
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.harness import Spread, data_file, interleave, machine, print_table, ratio

BIN = Path(sys.executable).parent
SENTENCES_A_DOCUMENT = 8


@dataclass(frozen=True)
class Run:
    seconds_to_ready: float
    peak_mb: float


def write_corpus(path: Path, sentences: list[str], megabytes: int) -> Path:
    dice, size = random.Random(0), 0
    with path.open("w", encoding="utf-8") as file:
        while size < megabytes * 1e6:
            size += file.write(" ".join(dice.choices(sentences, k=SENTENCES_A_DOCUMENT)) + "\n\n")
    return path


@contextlib.contextmanager
def started(program: str, *flags: str) -> Iterator[subprocess.Popen[str]]:
    line = [BIN / program, *flags]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            seen = ""
            while not re.search(r"\bready\b", seen):
                if not (text := process.stdout.readline()):
                    raise SystemExit(f"{program} stopped:\n{seen}")
                seen += text
            yield process
        finally:
            process.terminate()


def validate(corpus: Path, steps: int) -> Run:
    flags = ["--neuron.rule=next", "--neuron.synapses=next", "--neuron.step_seconds=0"]
    flags += [f"--dataset.path={corpus}", f"--wallet.hotkey={corpus.stem}", f"--neuron.max_steps={steps}"]
    start = time.perf_counter()
    with started("core_validator", *flags) as process:
        seconds, output = time.perf_counter() - start, process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"core_validator failed:\n{output}")
    return Run(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.corpus_size", description=__doc__)
    parser.add_argument("--text", type=data_file, default="prose.txt", help="its sentences fill the corpora")
    parser.add_argument("--megabytes", type=int, nargs=2, default=[100, 1000])
    parser.add_argument("--model", default="EleutherAI/pythia-70m", help="the one peer")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    sentences = re.split(r"(?<=[.!?])\s+", flags.text.read_text(encoding="utf-8").strip())
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOGITNET_HOME"] = folder
        corpora = {
            f"{size:,} MB": write_corpus(Path(folder, f"{size}.txt"), sentences, size)
            for size in flags.megabytes
        }
        with started("core_server", flags.model, "--neuron.precision=float32"):
            first = {name: validate(corpus, steps=5) for name, corpus in corpora.items()}
            peaks = {name: run.peak_mb for name, run in first.items()}

            def again(name: str) -> float:
                run = validate(corpora[name], steps=1)
                peaks[name] = max(peaks[name], run.peak_mb)
                return run.seconds_to_ready

            second = interleave({name: partial(again, name) for name in corpora}, flags.rounds)
    small, large = corpora
    rows = [[n, f"{peaks[n]:.0f}", f"{first[n].seconds_to_ready:.1f}", Spread.of(second[n])] for n in corpora]
    indexing = first[large].seconds_to_ready / first[small].seconds_to_ready
    growth = [f"{peaks[large] / peaks[small]:.2f}", f"{indexing:.1f}", ratio(second[large], second[small])]
    print_table(
        ["Corpus", "Peak memory, MB", "First start, s", "Later starts, s"], [*rows, ["Ratio", *growth]]
    )


if __name__ == "__main__":
    main()
