"""Make a small file of every stored format with a release's own commands.

`python -m tests.release.make_files COMMIT tests/release/format-N`, and then delete those whose format an
earlier folder has. The keys among them guard nothing.
"""

import contextlib
import io
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support import ROOT, Process

WORK = Path("/tmp/logitnet-release")  # some formats record the paths of the user's files
VALIDATE = [
    *("--dataset.path=text.txt", "--dataset.batch_size=2", "--dataset.block_size=8"),
    *("--stream.context_bytes=48", "--stream.span_bytes=48", "--stream.reference=model"),
    *("--neuron.step_seconds=0", "--network.charter=charter.json"),
]
COMPARE = ["--stream.context_bytes=16", "--stream.span_bytes=64", "--compare.max_bytes=9000"]
TRAIN = ["model", "--dataset.path=prepared", "--dataset.seed=1", "--dataset.block_size=16", "--output=run"]


def make_inputs():
    import transformers

    from tests.tiny import tiny_model

    for seed, name in enumerate(["model", "rival"]):
        shape = {"hidden_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 128}
        tiny_model(WORK / name, "gpt2", transformers.ByT5Tokenizer(extra_ids=0), seed, **shape)
    lines = (f"Crate {n * 7919 % 1000} left dock {n % 17} with {n * n % 89} pears. " for n in range(600))
    (WORK / "text.txt").write_text("".join(line + "\n\n" * (at % 20 == 19) for at, line in enumerate(lines)))
    lines = (f"Barge {n * 6007 % 1000} took {n * n % 97} figs to lock {n % 13}. " for n in range(600))
    (WORK / "other.txt").write_text("".join(line + "\n\n" * (at % 20 == 19) for at, line in enumerate(lines)))


def main(commit, target):
    archive = subprocess.check_output(["git", "archive", commit, "neurons", "protocol", "utils"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(WORK / "source", filter="data")
    os.environ |= {"LOGITNET_HOME": str(WORK / "home"), "PYTHONPATH": str(WORK / "source")}
    make_inputs()

    def start(*words):
        log = WORK / f"{len(list(WORK.glob('*.log')))}.log"
        return Process(log, "python", "-P", "-m", "neurons.cli", *words, cwd=WORK)

    def run(*words):
        process = start(*words)
        assert process.popen.wait() == 0, process.output
        return process.output

    run("logitnet", "network", "create", "charter.json", "--allow-private", "--work_bits=4")
    validator = run("logitnet", "wallet", "new").split()[0]
    run("logitnet", "network", "stake", validator, 10, "--network.charter=charter.json")
    with start("core_server", "model", "--network.charter=charter.json", "--registry.port=0") as first:
        url = re.search(r"--registry.url (\S+)", first.wait_for("ready").output)[1]
        with start(
            "core_server", "rival", "--network.charter=charter.json", f"--registry.url={url}"
        ) as second:
            second.wait_for("ready")
            run("core_validator", *VALIDATE, f"--registry.url={url}", "--neuron.max_steps=8")
            address = re.search(r"address (\S+),", first.output)[1]
            run(
                "logitnet",
                "compare",
                address,
                "rival",
                *COMPARE,
                "--dataset.path=other.txt",
                "--output=result.json",
            )
            for process in (first, second):  # killed, so that their records stay
                process.popen.kill()
    run("logitnet", "eval", "model", "--dataset.path=text.txt", "--neuron.precision=float16")  # for a tuning
    run("logitnet", "data", "prepare", "text.txt", "prepared", "--encoding=uint16")
    run("logitnet", "train", *TRAIN, "--train.steps=3")

    for path in WORK.rglob("*.sqlite"):
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    unwanted = ["source", "rival", "*.log", "*lock*", "*-shm", "*-wal", "corpus-cache", "identities"]
    shutil.copytree(WORK, target, ignore=shutil.ignore_patterns(*unwanted))
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main(*sys.argv[1:])
