"""The real commands as child processes, in a LOGITNET_HOME of their own."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from protocol import Endpoint
from protocol.storage import home

REST_SECONDS = 0.3  # for a rival's threads to stop spinning


@dataclass(frozen=True)
class Child:
    pid: int
    seconds: float  # from its start to its "ready" line
    line: str

    @property
    def address(self):
        return re.search(r"address (\S+),", self.line)[1]

    @property
    def endpoint(self):
        return Endpoint(self.address)

    @property
    def cpu_seconds(self):
        return sum(psutil.Process(self.pid).cpu_times()[:2])

    @property
    def peak_mib(self):
        """The most memory that it has had resident, mapped weights included."""
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) / 1024


@contextlib.contextmanager
def scratch_home():
    """So that no running neuron meets a benchmark's. The tuning choices are shared with the real home."""
    tuning = home() / "tuning"
    tuning.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tuning").symlink_to(tuning.absolute())
        os.environ["LOGITNET_HOME"] = folder
        try:
            yield Path(folder)
        finally:
            os.environ["LOGITNET_HOME"] = str(tuning.parent)


@contextlib.contextmanager
def python(*arguments, **options):
    """Run Python, and wait for a line with the word "ready"."""
    began = time.perf_counter()
    line = [sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(line, text=True, **pipes, **options) as process:
        try:
            said = []
            while not said or not re.search(r"\bready\b", said[-1]):
                said.append(process.stdout.readline())
                if not said[-1]:
                    raise SystemExit(f"A child process ended early:\n{''.join(said)}")
            yield Child(process.pid, time.perf_counter() - began, said[-1])
        finally:
            process.terminate()
            process.communicate()


def server(model):
    return python("-m", "neurons.cli", "core_server", model, "--neuron.device=cpu", "--axon.port=0")
