"""A vendor who lists a buyer gives it a score, and nothing else unless it says so."""

import asyncio
import json
import os
import re

import httpx2
import pytest

from neurons.config.common import Wallet
from neurons.node.wallet import open_hotkey
from protocol import Dendrite, QueryError
from tests.support import Process, run
from tests.vendors import write_text

pytestmark = pytest.mark.slow

UNIFORM = """
import numpy as np

class Uniform:
    tokens = [bytes([byte]) for byte in range(256)]

    def predict(self, rows):
        return np.tile(np.arange(256) == ord("a"), (len(rows), 1)) * 0.01
"""


def test_a_buyer_gets_only_its_score_until_the_vendor_offers_more(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(UNIFORM)
    write_text(tmp_path / "text.txt")
    buyer, at_vendors = open_hotkey(Wallet()), os.environ | {"LOGITNET_HOME": "vendor"}
    serve = ["core_server", "model.py:Uniform", "--axon.port=0", f"--neuron.allow={buyer.address}"]

    def address_of(server):
        return re.search(r"address (\S+),", server.wait_for("ready").output)[1]

    def complete(address):
        flags = ["--gateway.port=0", "--address", address]
        with Process(tmp_path / "gateway.log", "logitnet", "gateway", *flags) as gateway:
            url = re.search(r"http://\S+/v1", gateway.wait_for("ready").output)[0]
            body = {"model": "best", "prompt": "x", "max_tokens": 3, "temperature": 0}
            return httpx2.post(f"{url}/completions", json=body, timeout=60)

    def usage():
        [caller] = json.loads(run("logitnet", "usage", "--json", env=at_vendors).stdout)["callers"]
        return caller

    with Process(tmp_path / "first.log", *serve, env=at_vendors) as server:
        address = address_of(server)
        assert "offers score, quota 2,000,000 bytes" in server.output
        rows = ["--stream.context_bytes=16", "--stream.span_bytes=64", "--compare.max_bytes=6000"]
        done = run("logitnet", "compare", address, "--dataset.path=text.txt", *rows, "--json")
        result = json.loads(done.stdout)
        [entrant] = result["entrants"]
        assert (entrant["status"], entrant["signed"]) == ("ok", True)
        assert f"{buyer.address} begins the comparison {result['id'][:16]}" in server.output
        refused = run("logitnet", "query", "x", "--address", address)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "--neuron.offer score generate" in refused.stderr
        reply = complete(address)
        assert reply.status_code == 400 and "--neuron.offer score generate" in reply.text
        with pytest.raises(QueryError, match=r"--neuron\.offer score topk"):
            asyncio.run(Dendrite(buyer).next_phrases(address, "x"))
        stranger = run("logitnet", "query", "x", "--address", address, env=at_vendors)
        assert "--neuron.allow" in stranger.stderr and "stake" not in stranger.stderr

    with Process(
        tmp_path / "second.log", *serve, "--neuron.offer", "score", "topk", "generate", env=at_vendors
    ) as server:
        address = address_of(server)
        assert run("logitnet", "query", "x", "--address", address, "--max_tokens=2").stdout == "aa\n"
        assert complete(address).json()["choices"][0]["text"] == "aaa"
        assert asyncio.run(Dendrite(buyer).next_phrases(address, "x"))[0][0] == "a"
    caller = usage()
    taken = [caller[key] for key in ("hotkey", "bytes", "quota_left", "generated_tokens")]
    assert taken == [buyer.address, entrant["shown"], 2_000_000 - entrant["shown"], 5]
    assert f"{entrant['shown']:,}" in run("logitnet", "usage", env=at_vendors).stdout
