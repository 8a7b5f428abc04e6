"""Real servers: a model takes the title from its own rounding, which then comes back with better weights."""

import argparse
import contextlib
import json
import subprocess
import time

from benchmarks.harness import data_file
from benchmarks.processes import python, scratch_home
from benchmarks.rounding import save_rounded
from neurons.config.validator import CHAMPION_ANSWERS
from tests.support import BIN, DISTILGPT2, SMOLLM2
from utils.log import many


def server(model, hotkey):
    return python("-m", "neurons.cli", "core_server", model, f"--wallet.hotkey={hotkey}", "--axon.port=0")


def validate(home, flags, what, steps, is_done):
    """Run the validator until its report says `what`, and print that table."""
    path, began = home / "latest.json", None
    path.unlink(missing_ok=True)
    line = [BIN / "core_validator", *flags, f"--report.path={path}", f"--neuron.max_steps={steps}"]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as validator:
        try:
            while True:
                ended = validator.poll() is not None
                if path.exists():
                    report = json.loads(path.read_text())
                    began = began or report["step"]
                    if is_done(report["peers"]):
                        break
                if ended:
                    raise SystemExit(f"Not within {steps} steps: {what}")
                time.sleep(0.2)
        finally:
            validator.terminate()
    print(f"\nAfter {many(report['step'] - began + 1, 'step')}, {what}:", flush=True)
    subprocess.run([BIN / "logitnet", "table"], check=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.duel", description=__doc__)
    parser.add_argument("--text", type=data_file, default="prose.txt")
    parser.add_argument("--model", default=DISTILGPT2)
    parser.add_argument("--bits", type=int, default=5)
    parser.add_argument("--better", default=SMOLLM2)
    options, more = parser.parse_known_args()
    flags = [f"--dataset.path={options.text}", "--neuron.synapses=stream", "--neuron.step_seconds=0", *more]

    def is_crowned(peers):
        return peers[0]["champion"]

    def has_won(peers):
        return is_crowned(peers) and peers[0]["model"] == options.model

    def is_marked(peers):
        return any(peer["changed"] and peer["model"] == options.better for peer in peers)

    with scratch_home() as home:
        rounded = home / f"{options.bits}-bit"
        save_rounded(options.model, options.bits, rounded)
        with contextlib.ExitStack() as servers:
            with server(rounded, "first"):
                validate(home, flags, "the rounding is champion", CHAMPION_ANSWERS, is_crowned)
                servers.enter_context(server(options.model, "second"))
                validate(home, flags, f"{options.model} is champion", 30, has_won)
            servers.enter_context(server(options.better, "first"))
            validate(home, flags, "the restarted peer is marked as changed", 10, is_marked)


if __name__ == "__main__":
    main()
