"""A validator asks only what a server offers."""

import contextlib

from protocol.rpc.account import Account
from protocol.rpc.admission import Admission, Policy
from tests.peers import Honest


async def scoring_only(network, **options):
    return await network.serve(Honest(), admission=Admission(Policy(offers=frozenset(["score"]))), **options)


async def test_under_the_stream_rule_a_server_that_offers_only_the_score_has_failed_nothing(network):
    asked = []
    with contextlib.closing(Account(listed=[network.hotkey.address], quota=10**6)) as account:
        vendor = await scoring_only(network, observe=lambda name, *_: asked.append(name), account=account)
        other = await network.serve(Honest())
        peers = await network.validator().steps(2)
    own = peers[vendor.key]
    assert (own["status"], own["detail"], own["failures"], own["nLoss"]) == ("ok", None, {}, None)
    assert own["weight"] > 0 and peers[other.key]["nLoss"] > 0
    assert "TextCausalLMStream" in asked and set(asked) <= {"Hello", "Declare", "TextCausalLMStream"}


async def test_under_the_next_rule_it_earns_nothing_and_is_told_the_flag(network):
    vendor, _ = await scoring_only(network), await network.serve(Honest())
    own = (await network.validator("--neuron.rule=next").steps(1))[vendor.key]
    assert (own["status"], own["weight"]) == ("not offered", 0)
    assert "--neuron.offer score topk" in own["detail"]
