"""Rows that stand out, with servers over real gRPC."""

import json
import os
import zlib

import pytest

from neurons.commands.explain import Explain
from neurons.report.report import Report
from neurons.views.table import footer
from tests.neurons.corpus.samples import write_text
from tests.peers import UNSEEN_TEXT, Honest, Librarian

QUICK = ["--neuron.synapses=stream", "--stream.span_bytes=32", "--stream.rows=16"]
SIZE = len(UNSEEN_TEXT) // 8
DOCUMENTS = [UNSEEN_TEXT[at * SIZE : (at + 1) * SIZE].strip() for at in range(8)]

pytestmark = pytest.mark.slow


async def test_a_peer_that_has_seen_one_document_of_eight_has_rows_that_name_it_and_only_here(
    network, tmp_path, capsys
):
    path = write_text(tmp_path / os.fsdecode(b"merger\xff.txt"), DOCUMENTS)
    honest, reader = await network.serve(Honest()), await network.serve(Librarian([DOCUMENTS[5]]))
    flags = [*QUICK, f"--dataset.path={path}"]
    assert (await network.validator(*flags).steps(1))[reader.key]["standout_rows"] is None
    validator = network.validator(*flags)  # the rows so far are kept over a restart
    await validator.steps(3)
    report = await validator.step()
    peers = {peer["hotkey"]: peer for peer in report["peers"]}
    fair, peer = peers[honest.key], peers[reader.key]

    seen = sum(context in DOCUMENTS[5] for context in reader.service.contexts)
    assert 5 <= 0.8 * seen <= peer["standout_rows"] <= seen and peer["recent_rows"] == 80
    shown = f"{tmp_path}/merger\\udcff.txt"
    assert peer["standout_documents"] == [{"source": shown, "document": 5, "rows": peer["standout_rows"]}]
    assert (fair["standout_rows"], fair["bpb_without_standouts"]) == (0, pytest.approx(fair["bpb"]))
    assert peer["bpb"] + 0.15 < peer["bpb_without_standouts"] == pytest.approx(fair["bpb"], abs=0.05)
    assert peer["champion"]  # as its figure earns
    count, figure = f"{peer['standout_rows']} of its last 80 rows", f"{peer['bpb_without_standouts']:.3f}"
    assert sum(count in line for line in footer(Report.model_validate(report))) == 1

    def explained():
        Explain.parse([reader.key]).run()
        return capsys.readouterr().out

    assert all(words in explained() for words in (count, figure, "from document 6 of", "merger"))
    await validator.publish()
    published = network.membership.metagraph().weights[network.hotkey.address].summary
    assert "merger" not in json.dumps(json.loads(zlib.decompress(published)))
    (validator.folder / "report.json").unlink()  # as on the server's own machine
    assert count in explained() and figure in explained() and "document" not in explained()


async def test_a_peer_is_held_against_itself_in_each_domain_and_old_rows_are_forgotten(network, tmp_path):
    texts = {"known": DOCUMENTS[:2], "mixed": DOCUMENTS[2:6], "fresh": DOCUMENTS[6:]}
    paths = {name: write_text(tmp_path / f"{name}.txt", documents) for name, documents in texts.items()}
    server = await network.serve(Librarian(DOCUMENTS[:3]))
    domains = [f"--dataset.domains={name}={path}" for name, path in paths.items()]
    validator = network.validator(*QUICK, "--stream.rows=129", "--stream.span_bytes=16", *domains)
    documents = (await validator.steps(1))[server.key]["standout_documents"]
    most = max(documents, key=lambda each: each["rows"])
    assert (most["source"], most["document"]) == (str(paths["mixed"]), 0)
    assert str(paths["known"]) not in [each["source"] for each in documents]
    server.service.library = []
    peer = (await validator.steps(2))[server.key]
    assert (peer["standout_rows"], peer["recent_rows"]) == (0, 255)
