import itertools
import json
import random
import shutil
import zlib

import numpy as np
import pytest
from bittensor_core import Keypair

from neurons.commands.explain import Explain
from neurons.report import summary
from neurons.report.report import Report
from neurons.report.summary import summarise
from neurons.views.remedies import REMEDIES
from protocol import FailureKind, Hotkey
from protocol.errors import InputError
from tests.peers import Altered, Honest
from tests.support import ROOT

QUICK = ["--neuron.synapses=stream", "--stream.span_bytes=24"]


@pytest.fixture
def explain(capsys):
    def call(*args):
        capsys.readouterr()
        Explain.parse(list(map(str, args))).run()
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in args else printed

    return call


@pytest.mark.slow
async def test_the_true_cause_comes_first_beside_the_validator_and_from_the_registry_alone(
    network, explain, home
):
    # Fixed keys fix who gets which rows: by chance, one copy in forty looks significantly worse.
    keys = (Hotkey(Keypair.create_from_seed(bytes([seed]) * 32)) for seed in itertools.count())

    def serve(service):
        return network.serve(service, next(keys))

    champion = await serve(Honest(model="champion"))
    worse = await serve(Honest(skill=0.6))
    nan = await serve(Altered(Honest(), message=lambda values: values * np.nan))
    slow = await serve(Altered(Honest(skill=0.6)))
    await network.validator(*QUICK).steps(8)
    copy = await serve(Honest(model="copy"))
    await network.validator(*QUICK).steps(12)
    validator = network.validator(*QUICK, "--stream.timeout=3")
    new = await serve(Honest())
    slow.service.delay = 60
    peers = await validator.steps(1)
    await validator.publish()
    assert peers[champion.key]["champion"]

    truths = [
        (slow, "timeout", "too slow for the timeout of 3 s: 1 of 21 steps failed"),
        (new, "new", "after 1 step its average is 5% warmed up"),
        (copy, "champion", "UID 0 (champion) holds the champion's 50%"),
        (nan, "nan", "21 of 21 steps failed"),
        (worse, "worse", "is significant"),
    ]
    for source in ("report", "registry"):
        for server, cause, words in truths:
            found = explain(server.key, "--json")
            (opinion,) = found["validators"]
            assert (found["cause"], opinion["source"]) == (cause, source)
            assert opinion["weight"] == pytest.approx(peers[server.key]["weight"])
            first = next(line for line in explain(found["uid"]).splitlines() if line.startswith("  "))
            assert first.startswith("  1. ") and words in first
        shutil.rmtree(home / "validators", ignore_errors=True)  # as on the server's own machine


async def test_a_holder_that_dropped_out_and_its_stand_in_both_hear_of_the_claim(network, explain):
    holder, stand_in = await network.serve(Honest()), await network.serve(Honest(0.8))
    validator = network.validator(*QUICK)
    await validator.steps(6)
    await holder.axon.stop()
    await validator.steps(3)
    assert "gets that back" in json.dumps(explain(holder.key, "--json"))
    assert "takes it back" in json.dumps(explain(stand_in.key, "--json"))


async def test_under_the_next_rule_a_worse_model_is_told_so(network, explain):
    best, worse = await network.serve(Honest()), await network.serve(Honest(skill=0.3))
    await network.validator("--neuron.rule=next", "--neuron.synapses=next").steps(6)
    assert [explain(server.key, "--json")["cause"] for server in (best, worse)] == ["leader", "worse"]


async def test_clipping_comes_first_where_one_validator_alone_favours_a_peer(network, explain):
    favoured, other = await network.serve(Honest()), await network.serve(Honest(skill=0.5))
    for _ in range(2):
        network.membership.publish_weights(Hotkey.generate(), {favoured.key: 0.1, other.key: 0.9}, b"")
    validator = network.validator(*QUICK)
    weight = (await validator.steps(2))[favoured.key]["weight"]
    await validator.publish()
    assert explain(favoured.key, "--json")["cause"] == "clipped"
    printed = explain(favoured.key)
    assert f"clips {1 - 0.1 / ((0.2 + weight) / 3):.0%} of it" in printed.splitlines()[2]
    assert printed.count("it published no summary") == 2


async def test_a_peer_is_found_by_uid_hotkey_or_model_and_never_by_another_peers_claim(network, explain):
    first = await network.serve(Honest(model="gpt2"))
    for name in ("0", "77", first.key, "twin", "twin"):
        await network.serve(Honest(model=name))
    for name in (0, first.key, f"{first.key[:8]}…", "gpt2"):
        found = explain(name, "--json")
        assert (found["hotkey"], found["cause"]) == (first.key, "no weights")
    network.membership.announce_validator(network.hotkey)
    for name, words in [(77, "no registered server"), ("twin", "UIDs 4, 5"), (6, "is a validator")]:
        with pytest.raises(InputError, match=words):
            explain(name)


@pytest.mark.slow
async def test_no_summary_that_a_validator_signs_can_break_the_command(network, explain):
    servers = [await network.serve(Honest(skill)) for skill in (1, 0.9, 0.5)]
    report = Report.model_validate(await network.validator(*QUICK).step())
    good = json.loads(zlib.decompress(summary.encode(summarise(report))))
    dice, validator = random.Random(0), Hotkey.generate()
    extremes = [
        None,
        0,
        1,
        0.0,
        1.0,
        -1e6,
        1e6,
        5e-324,
        1e308,
        "gone",
        "new",
        "odd",
        "\x1b[2J",
        {},
        {"nan": 0},
    ]
    cases = [b"\x00", zlib.compress(b" " * 60_000_000), zlib.compress(b"[" * 100_000)]
    cases += [zlib.compress(json.dumps(good | {"format": 99}).encode())]
    for _ in range(250):
        columns = {name: list(column) for name, column in good["peers"].items()}
        fields = good | {"peers": columns, "champion": dice.choice([None, *columns["key"]])}
        for _ in range(2):
            name = dice.choice(list(columns))
            fitting = [value for value in extremes if value is None or type(value) is type(columns[name][0])]
            columns[name][dice.randrange(3)] = dice.choice(fitting)
        cases.append(zlib.compress(json.dumps(fields).encode()))
    shutil.rmtree(network.validator().folder)
    outputs = []
    for data in cases:
        network.membership.publish_weights(validator, {servers[0].key: 1}, data)
        outputs.append(explain(dice.choice(servers).key))
    assert all("damaged" in output for output in outputs[:3]) and "newer format" in outputs[3]
    assert sum("damaged" not in output for output in outputs) > 40
    assert "\x1b" not in "".join(outputs)


def test_every_failure_has_a_remedy_and_a_row_in_the_manual():
    manual = (ROOT / "docs" / "troubleshooting.md").read_text()
    assert set(FailureKind) < set(REMEDIES)
    assert [status for status in REMEDIES if f"| `{status}` |" not in manual] == []
