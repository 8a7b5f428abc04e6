"""Three real models on one localnet, ranked by one rule and then by the other."""

import argparse
import os
import shutil
import subprocess
from pathlib import Path

from benchmarks.harness import data_file
from benchmarks.processes import scratch_home
from tests.support import BIN, DISTILGPT2, GPT2, SMOLLM2

# Best first, by their bits per byte on prose.txt with the weights in hand.
MODELS = [SMOLLM2, GPT2, DISTILGPT2]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.ranking", description=__doc__)
    parser.add_argument("--text", type=data_file, default="prose.txt")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rules", nargs="+", choices=["stream", "next"], default=["stream", "next"])
    parser.add_argument("--keep", type=Path, help="copy each run's LOGITNET_HOME to a folder under this one")
    options, more = parser.parse_known_args()
    for rule in options.rules:
        flags = [f"--neuron.rule={rule}", f"--neuron.synapses={rule}", f"--neuron.max_steps={options.steps}"]
        line = [BIN / "logitnet", "localnet", *MODELS, f"--dataset.path={options.text}", *flags, *more]
        with scratch_home() as home:
            subprocess.run(line, stdout=subprocess.DEVNULL, check=True)
            subprocess.run([BIN / "logitnet", "table"], env=os.environ | {"COLUMNS": "100"}, check=True)
            if options.keep:
                shutil.copytree(home, options.keep / rule, symlinks=True)
        print(flush=True)


if __name__ == "__main__":
    main()
