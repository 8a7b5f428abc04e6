"""A buyer and its vendors, each a real process with a home of its own."""

import contextlib
import json
import os
import re
import signal

import pytest

from neurons.config.common import Wallet
from neurons.node.wallet import open_hotkey
from tests.direct import byte_model
from tests.support import Process, run
from tests.vendors import write_text

pytestmark = pytest.mark.slow

PREDICTORS = """
import os, re, signal
import numpy as np

class Uniform:
    tokens = [bytes([byte]) for byte in range(256)]

    def predict(self, rows):
        return np.zeros((len(rows), 256))

class Ascii(Uniform):
    def predict(self, rows):
        return np.tile(np.repeat([0.0, -30.0], 128), (len(rows), 1))

class Doomed(Uniform):
    history = ""

    def predict(self, rows):
        # A challenge begins with 32 live rows, and they dwindle. This dies five tokens into its second.
        self.history += "+" if len(rows) == 32 else "-"
        if re.search("[+]-+[+]{5}", self.history):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().predict(rows)
"""
ROWS = ["--stream.context_bytes=16", "--stream.span_bytes=64"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(PREDICTORS)
    text = write_text(tmp_path / "text.txt")
    text.write_bytes(text.read_text().encode("ascii", "ignore"))


def entrant(server):
    return "@".join(re.search(r"hotkey (\w+), address (\S+),", server.wait_for("ready").output).groups())


def test_a_killed_server_has_failed_the_others_finish_and_anyone_can_verify_it(tmp_path):
    buyer = open_hotkey(Wallet()).address
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                Process(
                    tmp_path / f"{name}.log",
                    *("core_server", f"models.py:{name}", "--axon.port=0", "--axon.tls"),
                    f"--neuron.allow={buyer}",
                    env=os.environ | {"LOGITNET_HOME": name},
                )
            )
            for name in ("Doomed", "Ascii")
        ]
        done = run(
            *("logitnet", "compare", *map(entrant, servers), "models.py:Uniform", "--dataset.path=text.txt"),
            *(*ROWS, "--dataset.seed=1", "--stream.rows=32", "--output=result.json", "--html=result.html"),
        )
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["stopped"], result["rows"]) == ("decided", 128)
    assert [(each["model"], each["status"], each["signed"], each["rows"]) for each in result["entrants"]] == [
        ("models.py:Ascii", "ok", True, 128),
        ("models.py:Uniform", "ok", False, 128),
        ("models.py:Doomed", "failed", True, 32),
    ]
    assert [each["bpb"] for each in result["entrants"]] == pytest.approx([7, 8, 8], rel=1e-4)
    assert [pair["verdict"] for pair in result["pairs"]] == ["better", "undecided", "undecided"]
    conclusion = "Of those that finished, models.py:Ascii is best on this text."
    assert conclusion in done.stdout
    assert conclusion in (tmp_path / "result.html").read_text()
    stranger = os.environ | {"LOGITNET_HOME": "stranger"}
    checked = run("logitnet", "verify", "result.json", "--dataset.path=text.txt", env=stranger)
    assert (checked.returncode, checked.stdout[:6], buyer in checked.stdout) == (0, "Sound:", True)


def test_ctrl_c_gives_a_sound_result(tmp_path):
    with Process(
        tmp_path / "server.log", "core_server", byte_model(tmp_path / "tiny"), "--axon.port=0"
    ) as server:
        # One alone is never measured to within so small a margin.
        flags = ["--dataset.path=text.txt", *ROWS, "--stream.rows=2", "--output=result.json"]
        with Process(tmp_path / "log", "logitnet", "compare", entrant(server), *flags) as buyer:
            buyer.wait_for(" 4 rows").popen.send_signal(signal.SIGINT)
            assert buyer.popen.wait(120) == 0, buyer.output
    result = json.loads((tmp_path / "result.json").read_text())
    [alone] = result["entrants"]
    assert (result["stopped"], alone["status"], alone["signed"]) == ("interrupted", "ok", True)
    assert alone["rows"] >= 4
    checked = run("logitnet", "verify", "result.json")
    assert checked.returncode == 0
    assert "Signed by tiny" in checked.stdout
