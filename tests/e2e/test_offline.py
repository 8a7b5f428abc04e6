"""A machine that has never reached the model hub."""

import json
import os
import re

import pytest

from tests.direct import byte_model
from tests.support import Process, run
from tests.vendors import write_text

pytestmark = pytest.mark.slow


def test_a_local_model_is_served_and_scored_as_with_its_weights_in_hand(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "nothing")}
    model, text = byte_model(tmp_path / "model"), tmp_path / "text.txt"
    write_text(text)
    text.write_text(f"Introduction\n\n{text.read_text()}")  # a document of one word
    with Process(tmp_path / "log", "core_server", model, "--axon.port=0", env=offline) as server:
        address = re.search(r"address (\S+),", server.wait_for("ready").output)[1]
        assert "does not offer topk" in server.output
        rows = ["--stream.context_bytes=16", "--stream.span_bytes=64", "--compare.max_bytes=6000"]
        done = run(
            "logitnet", "compare", address, model, "--dataset.path", text, *rows, "--json", env=offline
        )
    served, local = json.loads(done.stdout)["entrants"]
    assert served["status"] == "ok" and served["bpb"] == pytest.approx(local["bpb"], rel=1e-3)
