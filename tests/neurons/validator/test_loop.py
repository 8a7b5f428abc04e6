"""The validator against servers over real gRPC."""

import asyncio
import collections
import gc
import json
import os
import threading

import numpy as np
import psutil
import pytest

from neurons.config import network as config
from neurons.node.membership import join
from neurons.report.report import Report
from neurons.validator import scoreboard
from neurons.views.table import render
from protocol import Hotkey
from protocol.errors import InputError
from tests.network import serving
from tests.peers import Altered, Honest, next_altered, reads_ahead, sharpened
from tests.support import wait_for

NEXT = ["--neuron.rule=next", "--neuron.synapses=next,lm"]
either_rule = pytest.mark.parametrize("rule", [NEXT, []], ids=["next", "stream"])


def text_of(report):
    return "\n".join(line.plain for line in render(Report.model_validate(report), False, 80))


@either_rule
async def test_with_no_peers_it_says_how_to_start_one(network, rule):
    report = await network.validator(*rule).step()
    assert report["peers"] == []
    assert "core_server gpt2" in text_of(report)


@either_rule
async def test_a_lone_good_peer_gets_all_the_weight(network, rule):
    server = await network.serve(Honest())
    await network.validator(*rule, "--neuron.max_steps=2").run()
    assert network.membership.metagraph().weights[network.hotkey.address].weights == {server.key: 1}


async def test_a_validator_that_started_first_publishes_as_soon_as_a_peer_earns(network):
    server, seen = await network.serve(Honest()), []
    network.membership.withdraw(server.hotkey)

    def watch(_):
        seen.append(bool(network.membership.metagraph().weights))
        network.membership.announce_server(server.hotkey, "late", server.endpoint.address, b"")

    await network.validator(*NEXT, "--neuron.max_steps=3", viewers=[watch]).run()
    assert seen == [False, False, True]


async def test_weights_are_renewed_through_a_pause_that_would_outlast_them(network, monkeypatch):
    monkeypatch.setattr("neurons.validator.loop.LONG_SECONDS", 0.01)
    server, steps, times = await network.serve(Honest()), [], set()
    validator = network.validator(*NEXT, "--dataset.days=3000", viewers=[steps.append])
    running = asyncio.create_task(validator.run())
    try:
        async with asyncio.timeout(60):
            while len(times) < 3:
                await asyncio.sleep(0.01)
                if record := network.membership.metagraph().weights.get(network.hotkey.address):
                    assert record.weights == {server.key: 1}
                    times.add(record.time)
    finally:
        running.cancel()
        await asyncio.wait([running])
    assert len(steps) == 1


@either_rule
async def test_the_better_of_two_peers_ranks_first(network, rule):
    worse, better = await network.serve(Honest(0.3)), await network.serve(Honest())
    peers = await network.validator(*rule).steps(6)
    assert list(peers) == [better.key, worse.key]
    assert peers[better.key]["weight"] > peers[worse.key]["weight"] > 0
    assert sum(peer["weight"] for peer in peers.values()) == pytest.approx(1)


@either_rule
@pytest.mark.slow
async def test_silence_invents_no_weights(network, rule, monkeypatch):
    monkeypatch.setattr("neurons.scoring.examiner.FARTHEST_SECONDS", 0)  # a busy loopback may seem far
    for _ in range(2):
        await network.serve(Altered(Honest(), delay=60))
    reports = []
    flags = ["--dendrite.timeout=1", "--stream.timeout=1", "--neuron.max_steps=1"]
    await network.validator(*rule, *flags, viewers=[lambda report: reports.append(report.as_json())]).run()
    assert [(peer["status"], peer["weight"], peer["nLoss"]) for peer in reports[0]["peers"]] == [
        ("timeout", 0, None)
    ] * 2
    assert "timeout: no answer within 1 s" in text_of(reports[0])
    assert not network.membership.metagraph().weights


@either_rule
@pytest.mark.slow
async def test_a_peer_that_stops_answering_loses_its_weight(network, rule):
    dying, living = await network.serve(Honest()), await network.serve(Honest(0.5))
    validator = network.validator(*rule)
    assert (await validator.steps(6))[dying.key]["weight"] > 0.5
    await dying.axon.stop()
    weights = [(await validator.steps(5))[dying.key]["weight"] for _ in range(4)]
    assert weights == sorted(weights, reverse=True)
    assert weights[-1] < 0.3
    with join(config.RegistrySettings(lifetime=1), config.NetworkSettings()) as brief:
        brief.announce_server(dying.hotkey, "bigram", dying.endpoint.address, b"")
    await asyncio.to_thread(wait_for, lambda: len(network.membership.metagraph().servers) == 1)
    peers = await validator.steps(1)
    assert [(key, peer["status"], peer["weight"]) for key, peer in peers.items()] == [
        (living.key, "ok", 1),
        (dying.key, "gone", 0),
    ]


@either_rule
@pytest.mark.slow
async def test_sampling_two_of_six_finds_the_good_peer_that_answers_last(network, rule):
    for skill in (0.01, 0.02, 0.03, 0.04, 0.05):
        await network.serve(Honest(skill))
    good = await network.serve(Altered(Honest(), delay=0.005))
    peers = await network.validator(*rule, "--nucleus.topk=2").steps(9)
    assert [peer["updates"] for peer in peers.values()] == [3] * 6
    best, *others = peers.values()
    assert best["hotkey"] == good.key
    assert all(peer["nvLoss"] > best["nvLoss"] + 1 for peer in others)


def first(value):
    def change(array):
        array.flat[0] = value
        return array

    return change


BAD_REPLIES = {
    "negative": ({"probabilities": first(-5)}, "bad reply", "negative"),
    "over one": ({"probabilities": lambda p: p * 3}, "bad reply", "over 1"),
    "inf": ({"probabilities": first(np.inf)}, "nan", "NaN or inf"),
    "all NaN": ({"probabilities": lambda p: p * np.nan}, "nan", "NaN or inf"),
    "fewer rows": ({"probabilities": lambda p: p[:1], "lengths": lambda n: n[:1]}, "bad reply", "shape [8, "),
    "id out of range": ({"tokens": first(50_257)}, "bad reply", "token id"),
    "empty phrase": ({"lengths": first(0)}, "bad reply", "tokens in a phrase"),
    "long phrase": ({"lengths": first(255)}, "bad reply", "tokens in a phrase"),
    "2,000 more tokens": ({"tokens": lambda t: np.resize(t, len(t) + 2_000)}, "bad reply", "tokens: "),
}


async def test_bad_replies_are_refused_with_a_reason_and_harm_nobody_else(network):
    honest = await network.serve(Honest())
    bad = {name: await network.serve(next_altered(Honest(), **BAD_REPLIES[name][0])) for name in BAD_REPLIES}
    peers = await network.validator(*NEXT).steps(2)
    assert (peers[honest.key]["status"], peers[honest.key]["weight"]) == ("ok", 1)
    for name, (_, status, reason) in BAD_REPLIES.items():
        peer = peers[bad[name].key]
        assert (peer["status"], peer["weight"]) == (status, 0), name
        assert reason in peer["detail"], name
        assert peer["nvLoss"] == pytest.approx(20) if status == "nan" else peer["nvLoss"] < 20
        assert peer["nvLoss"] >= peers[honest.key]["nvLoss"]


async def test_reading_ahead_in_textcausallm_is_shown_and_not_paid(network):
    honest, cheat = await network.serve(Honest()), await network.serve(reads_ahead(Honest()))
    peers = await network.validator(*NEXT).steps(3)
    assert peers[cheat.key]["sLoss"] < 0.001 < 3 < peers[honest.key]["sLoss"]
    assert peers[cheat.key]["weight"] == pytest.approx(peers[honest.key]["weight"])


@pytest.mark.slow
async def test_sharpening_earns_less_under_the_next_rule(network):
    honest, cheat = await network.serve(Honest()), await network.serve(sharpened(Honest()))
    peers = await network.validator(*NEXT).steps(30)
    assert peers[cheat.key]["weight"] < peers[honest.key]["weight"]


@either_rule
async def test_a_record_that_claims_anothers_address_earns_nothing_and_gets_no_text(network, rule):
    victim, thief = await network.serve(Honest()), Hotkey.generate()
    network.membership.announce_server(thief, "thief", victim.endpoint.address, b"")
    peers = await network.validator(*rule).steps(2)
    assert (peers[thief.address]["status"], peers[thief.address]["weight"]) == ("displaced", 0)
    assert len(victim.service.queries) == 2


@either_rule
async def test_scores_follow_hotkeys_across_a_restart(network, rule):
    a, b, c = [await network.serve(Honest(skill)) for skill in (1, 0.6, 0.2)]
    before = await network.validator(*rule).steps(3)
    await b.axon.stop()
    network.membership.withdraw(b.hotkey)
    d = await network.serve(Honest(0.05), port=int(b.endpoint.address.split(":")[1]))
    after = await network.validator(*rule).steps(1)
    assert {key: peer["updates"] for key, peer in after.items()} == {a.key: 4, b.key: 3, c.key: 4, d.key: 1}
    assert list(after) == [a.key, c.key, d.key, b.key]
    assert [after[key]["uid"] for key in (a.key, c.key)] == [before[key]["uid"] for key in (a.key, c.key)]


async def test_state_from_either_rule_opens_under_the_other(network):
    server = await network.serve(Honest())
    first = (await network.validator(*NEXT).steps(2))[server.key]
    second = (await network.validator("--neuron.synapses=stream").steps(1))[server.key]
    third = (await network.validator(*NEXT).steps(1))[server.key]
    assert (first["bpb"], second["nvLoss"], third["bpb"]) == (None, first["nvLoss"], second["bpb"])
    assert (second["weight"], third["weight"], third["updates"]) == (1, 1, 4)


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda data: data[:200],
        lambda _: b"\xff\x00junk",
        lambda _: b"[]",
        lambda _: b'{"format":1}',
        lambda data: data.replace(b'"total":', b'"total":NaN,"mass":', 1),
    ],
)
async def test_a_damaged_state_file_is_kept_and_the_good_copy_is_used(network, damage):
    server, validator = await network.serve(Honest()), network.validator(*NEXT)
    await validator.steps(2)
    path = validator.folder / "scoreboard.json"
    path.write_bytes(broken := damage(path.read_bytes()))
    assert (await network.validator(*NEXT).steps(1))[server.key]["updates"] == 3
    assert [kept.read_bytes() for kept in validator.folder.glob("*.damaged-*")] == [broken]


async def test_state_from_a_later_version_is_refused_and_left_alone(network):
    validator = network.validator(*NEXT)
    (path := validator.folder / "scoreboard.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        network.validator(*NEXT)
    assert path.exists()


async def test_restart_begins_again_and_keeps_the_old_scoreboard(network):
    server, validator = await network.serve(Honest()), network.validator(*NEXT)
    await validator.steps(2)
    assert (await network.validator(*NEXT, "--neuron.restart").steps(1))[server.key]["updates"] == 1
    assert json.loads(next(validator.folder.glob("scoreboard.json.old-*")).read_text())["step"] == 2


async def test_the_report_has_the_fixed_keys_and_null_for_the_unknown(network, tmp_path):
    await network.serve(Honest())
    await network.validator("--neuron.synapses=stream", f"--report.path={tmp_path}/out/r.json").step()
    report = json.loads((tmp_path / "out/r.json").read_text())
    assert (report["format"], report["step"], report["rule"]) == (1, 1, "stream")
    peer = report["peers"][0]
    assert [peer[key] for key in ("rank", "uid", "model", "status", "weight", "updates")] == [
        1,
        0,
        "bigram",
        "ok",
        1,
        1,
    ]
    assert [peer[key] for key in ("nLoss", "nvLoss", "sLoss", "vLoss", "nTime")] == [None] * 5
    assert peer["bpb"] > peer["bpb_ci"] > 0


async def test_a_slow_peer_does_not_hold_up_anothers_stream(network):
    quick, finished = Honest(), asyncio.Event()

    class Waiter(Honest):
        async def forward(self, query, stake):
            await finished.wait()
            return await super().forward(query, stake)

    await network.serve(Waiter())
    await network.serve(quick, observe=lambda name, *_: name == "TextCausalLMStream" and finished.set())
    peers = await network.validator().steps(1)
    assert [peer["detail"] for peer in peers.values()] == [None, None]


async def test_the_sandbox_is_started_without_forking_this_interpreter(network):
    forks = []
    os.register_at_fork(before=lambda: forks.append(1))
    await network.serve(Honest())
    await network.validator().steps(1)
    assert any("sandbox_child.py" in " ".join(child.cmdline()) for child in psutil.Process().children())
    assert not forks


@pytest.mark.slow
async def test_resources_level_off_while_ports_and_keys_rotate(network, monkeypatch):
    monkeypatch.setattr(scoreboard, "MAX_ABSENT", 32)  # so that the board is full early
    flags = [
        "--neuron.rule=next",
        "--neuron.synapses=next",
        "--dataset.batch_size=1",
        "--nucleus.next_topk=8",
    ]
    validator, process = network.validator(*flags), psutil.Process()
    service, usage = Honest(), {}
    service.queries = collections.deque(maxlen=1)
    for turn in range(1, 201):
        async with serving(service) as server:
            with join(config.RegistrySettings(lifetime=60), config.NetworkSettings()) as member:
                member.announce_server(server.hotkey, "m", server.endpoint.address, b"")
                assert (await validator.steps(5))[server.key]["status"] == "ok"
                member.withdraw(server.hotkey)
        if turn in (100, 200):
            gc.collect()
            # Python keeps a stand-in for each of gRPC's own threads that it has ever met.
            own = sum(not each.name.startswith("Dummy") for each in threading.enumerate())
            sizes = len(validator.board.peers), own, process.num_fds()
            usage[turn] = np.array([*sizes, process.num_threads(), process.memory_info().rss >> 20])
    assert validator.board.step == 1_000
    assert (usage[200] - usage[100] <= [0, 2, 4, 6, 10]).all(), usage
