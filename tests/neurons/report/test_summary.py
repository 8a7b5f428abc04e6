import random
import re
import zlib

import pytest

from neurons.report.report import Report
from neurons.report.summary import decode, encode, short_key, summarise
from protocol import FailureKind, Hotkey, QueryError
from protocol.network.records import MAX_SUMMARY_BYTES
from tests.peers import Honest


class Echo(Honest):
    """Tries to get the challenge published, as the words of its error."""

    def stream(self, contexts, stake):
        raise QueryError(FailureKind.SERVER_ERROR, contexts[0])


async def test_the_published_summary_holds_numbers_and_no_text_of_a_challenge_or_a_peer(network):
    honest, echo = await network.serve(Honest(model="own words")), await network.serve(Echo())
    validator = network.validator()
    peers = await validator.steps(2)
    await validator.publish()
    assert peers[echo.key]["detail"].strip() in network.text.read_text()

    data = network.membership.metagraph().weights[network.hotkey.address].summary
    published = decode(data)
    assert published.standings[short_key(honest.key)].loss == pytest.approx(peers[honest.key]["bpb"], 1e-3)
    names = {"format", *type(published).model_fields, *type(published.peers[0]).model_fields}
    strings = set(re.findall(r'"(.*?)"', zlib.decompress(data).decode())) - names
    assert strings == {"stream", "ok", "server error", short_key(honest.key), short_key(echo.key)}


async def test_a_published_figure_prints_as_the_reports_does(network):
    await network.serve(Honest())
    report, dice = Report.model_validate(await network.validator().step()), random.Random(0)
    names = {"bpb": "loss", "bpb_ci": "interval", "gap": "gap", "gap_ci": "gap_ci"}
    figures = [{name: 10 ** dice.uniform(-4, 1.4) for name in names} for _ in range(300)]
    report.peers = [report.peers[0].model_copy(update=own) for own in figures]
    for peer, own in zip(summarise(report).peers, figures, strict=True):
        assert [f"{getattr(peer, name):.3f}" for name in names.values()] == [f"{x:.3f}" for x in own.values()]


@pytest.mark.slow
async def test_a_summary_of_too_many_peers_fits_and_keeps_the_champion_and_the_failing(network):
    await network.serve(Honest())
    report, dice = await network.validator().step(), random.Random(0)
    report["peers"] = [
        report["peers"][0]
        | {"hotkey": Hotkey.generate().address, "bpb": 1 + dice.random(), "weight": dice.random() / 4_000}
        for _ in range(8_000)
    ]
    report["champion"], report["peers"][-1]["status"] = report["peers"][-2]["hotkey"], "timeout"
    data = encode(summarise(Report.model_validate(report)))
    published = decode(data)
    assert len(data) <= MAX_SUMMARY_BYTES
    assert published.omitted > 0 and published.omitted + len(published.peers) == 8_000
    assert {short_key(report["peers"][at]["hotkey"]) for at in (0, -1, -2)} <= set(published.standings)
