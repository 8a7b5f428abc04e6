"""Public data, and running the commands as a user would."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent

GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-70m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
SMOLLM2_INSTRUCT = f"{SMOLLM2}-Instruct"


def shared(name):
    """The path of a public data file such as "data/prose.txt"; skips the test where it is absent."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the public data file shared/{name} is not beside the checkout")
    return path


def run(program, *args, **options):
    """Run a console command to its end."""
    return subprocess.run([BIN / program, *map(str, args)], capture_output=True, text=True, **options)


def wait_for(condition, seconds=120):
    """Poll until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.1)
    return result


def all_ended(processes):
    """Whether these psutil processes have exited, reaped or not."""

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


class Process:
    """A console command in the background, with stdout and stderr in the file `log`."""

    def __init__(self, log, program, *args, prefix=(), **options):
        self.log = log
        with log.open("wb") as file:
            line = [*prefix, BIN / program, *map(str, args)]
            self.popen = subprocess.Popen(line, stdout=file, stderr=subprocess.STDOUT, **options)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, text, seconds=180):
        wait_for(lambda: text in self.output or self.popen.poll() is not None, seconds)
        assert text in self.output, self.output
        return self

    def stop(self):
        self.popen.terminate()
        try:
            return self.popen.wait(30)
        finally:
            self.popen.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
