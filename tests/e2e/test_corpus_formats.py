import json
import socket

import pytest

from neurons.config import network as config
from neurons.config.dataset import Dataset
from neurons.corpus.prepare import prepare
from neurons.node.membership import join
from protocol.identity import Hotkey
from protocol.network.charter import Charter
from tests.neurons.corpus.samples import numbered, write_text
from tests.peers import Honest
from tests.support import Process, run, wait_for

pytestmark = pytest.mark.slow

LOSSES = ("nLoss", "nvLoss", "sLoss", "vLoss")
QUICK = ["--neuron.rule=next", "--neuron.step_seconds=0", "--dataset.batch_size=2", "--dendrite.timeout=120"]
FEW = ["--dataset.batch_size=2", "--nucleus.next_topk=64", "--nucleus.lm_topk=16"]


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "corpus/a.txt", [*numbered("a", 8, 200), "the"])


async def test_every_encoding_and_every_restart_gives_the_same_challenges_and_losses(
    network, text, tmp_path, home
):
    peer = Honest()
    server = await network.serve(peer)

    async def validate(corpus, *runs):
        hotkey, peer.queries, peer.contexts = Hotkey.generate(), [], []
        (home / "sent.sqlite").unlink(missing_ok=True)  # as in another home
        for steps in runs:
            peers = await network.validator(f"--dataset.path={corpus}", *FEW, hotkey=hotkey).steps(steps)
        losses = [peers[server.key][name] for name in ("bpb", *LOSSES)]
        assert None not in losses
        return [query.tokens.tolist() for query in peer.queries], peer.contexts, losses

    whole = await validate(text, 3)
    assert await validate(text, 1, 1, 1) == whole
    for encoding in ("uint16", "uint32", "int32", "int64"):
        prepare(Dataset(path=[text]), tmp_path / encoding, encoding)
        assert await validate(tmp_path / encoding, 3) == whole


def test_real_neurons_agree_across_formats_and_restarts_and_count_short_documents(
    text, tiny_folder, tmp_path, home
):
    prepare(Dataset(path=[text]), tmp_path / "mds", "uint16")

    def validate(hotkey, corpus, steps):
        report = tmp_path / f"{hotkey}.json"
        flags = [f"--wallet.hotkey={hotkey}", f"--dataset.path={corpus}", f"--report.path={report}"]
        flags += ["--dataset.seed=5", "--neuron.synapses=next,lm", f"--neuron.max_steps={steps}"]
        result = run("core_validator", *QUICK, *flags)
        assert result.returncode == 0, result.stderr
        report = json.loads(report.read_text())
        assert report["corpus"]["short_documents"] == 1
        for output in (result.stdout, result.stderr):  # the table's footer, and the last line of the log
            assert "1 skipped as under two tokens" in output.splitlines()[-1]
        (peer,) = report["peers"]
        return [peer[name] for name in LOSSES]

    with Process(tmp_path / "server.log", "core_server", tiny_folder, "--neuron.precision=float32") as server:
        server.wait_for("ready")
        whole = validate("text", text, 3)
        assert None not in whole
        (home / "sent.sqlite").unlink()  # as in another home
        assert validate("mds", tmp_path / "mds", 1) != whole
        assert validate("mds", tmp_path / "mds", 2) == whole


def test_a_validator_can_be_told_to_stop_at_a_short_document(text):
    result = run("core_validator", f"--dataset.path={text}", "--dataset.short_documents=error")
    assert result.returncode == 2
    assert "a.txt, line 17: the document is under two tokens" in result.stderr.splitlines()[-1]


def test_on_a_network_with_a_charter_a_validator_waits_for_new_text_unless_it_may_reuse(tmp_path):
    charter, report, log = tmp_path / "charter.json", tmp_path / "report.json", tmp_path / "log"
    charter.write_bytes(Charter.found(Hotkey.generate(), name="test", allow_private=True).encode())
    folder = write_text(tmp_path / "corpus/a.txt", numbered("a", 2, 100)).parent
    flags = [*QUICK, "--neuron.synapses=next", f"--network.charter={charter}"]
    flags += [f"--dataset.path={folder}", f"--report.path={report}"]

    def corpus():
        return json.loads(report.read_text())["corpus"]

    with (
        join(config.RegistrySettings(lifetime=600), config.NetworkSettings(charter=charter)) as network,
        socket.socket() as deaf,
    ):
        deaf.bind(("127.0.0.1", 0))  # text counts as sent whether or not the peer answers
        network.announce_server(Hotkey.generate(), "deaf", f"127.0.0.1:{deaf.getsockname()[1]}", b"")
        with Process(log, "core_validator", *flags) as validator:
            validator.wait_for("Waiting for new files")
            write_text(folder / "b.txt", numbered("b", 2, 100))
            wait_for(lambda: validator.output.count("Waiting for new files") == 2)
            assert validator.stop() == 0
        assert (corpus()["documents"], corpus()["epoch"]) == (4, 1)
        assert (
            "epoch 2 reuses"
            in run("core_validator", *flags, "--dataset.reuse", "--neuron.max_steps=1").stderr
        )
        assert corpus()["epoch"] == 2
