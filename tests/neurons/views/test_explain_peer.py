import json

import pytest

from neurons.commands.explain import Explain
from neurons.views.prose import label, short_name
from protocol.errors import InputError
from tests.peers import Honest

NAMES = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/gpt2", "distilgpt2"]


async def test_after_a_run_has_stopped_a_peer_is_found_by_the_end_of_its_name(network, capsys):
    servers = [await network.serve(Honest(model=name)) for name in NAMES]
    await network.validator("--neuron.synapses=stream").step()
    for server in servers:
        network.membership.withdraw(server.hotkey)
    typed = {"SmolLM2-135M": 0, "smollm2-135m": 0, "…LM2-135M": 0, "Instruct": 1, "gpt2": 2, "lgpt2": 3}
    for name, meant in typed.items():
        Explain.parse([name, "--json"]).run()
        assert json.loads(capsys.readouterr().out)["hotkey"] == servers[meant].key
    for name, words in [
        ("pt2", "fits UIDs"),
        ("SmolLM2", "no registered server"),
        ("", "no registered server"),
    ]:
        with pytest.raises(InputError, match=words):
            Explain.parse([name]).run()


@pytest.mark.parametrize("steps_away", [1, 10_000])
async def test_a_peer_that_comes_back_from_an_outage_is_called_neither_new_nor_gone(
    network, capsys, steps_away
):
    def explained(server):
        Explain.parse([server.key, "--json"]).run()
        return json.loads(capsys.readouterr().out)["validators"][0]["reasons"][0]

    await network.serve(Honest())
    old = await network.serve(Honest(0.9))
    validator = network.validator("--neuron.synapses=stream")
    await validator.steps(2)
    network.membership.withdraw(old.hotkey)
    validator.board.step += steps_away - 1
    assert (old.key in await validator.steps(1)) == (steps_away == 1)
    await network.serve(old.service, old.hotkey)
    newcomer = await network.serve(Honest(0.8))
    assert explained(old)["cause"] == "away" and "new" not in explained(old)["text"]
    assert explained(newcomer)["cause"] == "new"


def test_a_shortened_name_keeps_its_end_and_says_that_it_is_cut():
    assert short_name("HuggingFaceTB/SmolLM2-135M") == "…/SmolLM2-135M"
    assert short_name("x" * 30 + "/final") == "…" + "x" * 17 + "/final"
    assert label(1, "x" * 60 + "-a") == "UID 1 (…" + "x" * 45 + "-a)"
    assert label(2, " ") == "UID 2 (no name)"


async def test_a_crashed_server_whose_port_another_has_taken_is_told_that_and_not_of_clocks(network, capsys):
    def explained():
        Explain.parse([crashed.key]).run()
        return capsys.readouterr().out

    crashed, validator = await network.serve(Honest()), network.validator("--neuron.synapses=stream")
    await validator.step()
    await crashed.axon.stop()
    await network.serve(Honest(), port=int(crashed.endpoint.address.rpartition(":")[2]))
    assert (await validator.steps(1))[crashed.key]["status"] == "displaced"
    texts = [explained()]
    await network.serve(crashed.service, crashed.hotkey)
    assert (await validator.steps(1))[crashed.key]["status"] == "ok"
    await validator.publish()
    (validator.folder / "report.json").unlink()  # as on the server's own machine
    for text in [*texts, explained()]:
        assert "another server answers" in text and "clock" not in text
