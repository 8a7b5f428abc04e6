import asyncio
import json

import numpy as np
import pytest

from neurons.scoring.topk_losses import next_probabilities
from protocol import Dendrite, FailureKind, QueryError, Reply, generate
from protocol.client import mix
from protocol.rpc.admission import Admission, Policy
from protocol.rpc.generation import FinishReason, Piece
from protocol.synapse import NextReply
from protocol.vocab.standard import standard_vocabulary
from tests.generation import Scripted
from tests.network import serving
from tests.peers import Altered, Honest
from tests.support import run


def listing(*rows):
    """A reply from {text or tokens: probability} for each row."""
    encode = standard_vocabulary().encode
    phrases = [[encode(key) if isinstance(key, str) else key for key in row] for row in rows]
    return NextReply(
        np.array([list(row.values()) for row in rows], np.float32),
        np.array([list(map(len, row)) for row in phrases], np.uint8),
        np.array([token for row in phrases for phrase in row for token in phrase], np.uint16),
    )


def says(*turns):
    """A server that lists each of `turns` in order, and then the last for ever."""
    inner = Honest()
    return Altered(inner, lambda *_: Reply(listing(turns[min(len(inner.queries), len(turns)) - 1])))


async def text(prompt, servers=None, **options):
    return "".join([piece async for piece in generate(prompt, servers, **options)])


async def query(*args):
    return await asyncio.to_thread(run, "logitnet", "query", *args)


async def test_one_server_writes_in_one_call_and_the_next_goes_on_where_it_fails():
    failing = Scripted(" one", " two", QueryError(FailureKind.NAN, "NaN"))
    second = Scripted(" three", QueryError(FailureKind.BUSY, "full"))
    async with (
        serving(Honest(), generator=failing) as best,
        serving(Honest(), generator=second) as middle,
        serving(says({" old": 1.0})) as old,
    ):
        pieces = generate("Count", [best.endpoint, middle.endpoint, old.endpoint], max_tokens=5)
        assert [piece async for piece in pieces] == [" one", " two", " three", " old", " old"]
        assert pieces.finish_reason == "length" and not best.service.queries
    assert [(request.prompts, request.max_tokens) for request in second.requests] == [(["Count one two"], 3)]


async def test_the_command_says_why_it_stopped_and_what_the_model_did_not_see(network):
    await network.serve(
        Honest(), generator=Scripted(Piece(0, "hi", 1, 1, (), FinishReason.END, truncated=True))
    )
    result = await query("x")
    assert (
        result.stdout == "hi\n" and "the model ended the text" in result.stderr and "window" in result.stderr
    )


def test_a_mix_gives_each_row_the_weighted_mean_of_the_probabilities():
    first = listing({" a": 0.5, " b c": 0.5}, {" x y z": 0.9, " a": 0.1})
    second = listing({" b": 0.2, " a": 0.3, " d": 0.5}, {" x": 0.4, " y": 0.3, " b c": 0.3})
    held = np.array([standard_vocabulary().encode(truth) for truth in (" b c d", " x y q")])
    token, phrase = next_probabilities(mix([first, second], [3, 1]), held)
    assert token == pytest.approx([0.75 * 0.5 + 0.25 * 0.2, 0.75 * 0.9 + 0.25 * 0.4], abs=1e-3)
    assert phrase == pytest.approx([0.75 * 0.5 + 0.25 * 0.2, 0.25 * 0.4], abs=1e-3)


async def test_the_best_ranked_server_answers_alone_and_a_mix_can_outvote_it(network):
    third = await network.serve(says({" two": 1.0}))
    best = await network.serve(says({" one": 0.6, " two": 0.4}))
    unranked = await network.serve(says({" junk": 1.0}))
    network.membership.publish_weights(network.hotkey, {best.key: 0.7, third.key: 0.3}, b"")
    assert await text("Count", max_tokens=2) == " one one"
    assert not third.service.inner.queries
    report = json.loads((await query("Count", "--peers=3", "--max_tokens=2", "--json")).stdout)
    assert (report["text"], report["finish_reason"]) == (
        " two two",
        "length",
    )  # 0.7 × 0.4 + 0.3 against 0.7 × 0.6
    shares = {peer["hotkey"]: peer["share"] for peer in report["peers"]}
    assert shares == pytest.approx({best.key: 0.7, third.key: 0.3})
    assert not unranked.service.inner.queries


@pytest.mark.parametrize("peers", [1, 2])
async def test_the_text_goes_on_when_a_peer_dies_in_the_middle(peers):
    async with (
        serving(says({" one": 1.0})) as best,
        serving(says({" two": 1.0})) as second,
        serving(says({" three": 1.0})) as third,
    ):
        pieces, servers = [], {third.endpoint: 1, best.endpoint: 5, second.endpoint: 2}
        async for piece in generate("Count", servers, peers=peers, max_tokens=4):
            pieces.append(piece)
            if len(pieces) == 2:
                await best.axon.stop()
        assert pieces == [" one", " one", " two", " two"]
        asked = second.service.inner.queries[-1].tokens[0].tolist()
        assert standard_vocabulary().decode(asked) == b"Count one one two"
        assert len(third.service.inner.queries) == (2 if peers == 2 else 0)


@pytest.mark.slow
async def test_peers_that_send_nothing_usable_are_passed_over_and_the_last_failure_is_an_error(network):
    services = [
        says({" x": np.nan}),
        says({" x": 0.0}),
        says({" x": 1.0, " y": 1.0}),
        Altered(Honest(), delay=60),
    ]
    bad = [(await network.serve(service)).endpoint for service in services]
    good = (await network.serve(says({" fine": 0.5}))).endpoint.address
    assert await text("It is", [*bad, good], max_tokens=1, dendrite=Dendrite(timeout=2)) == " fine"
    with pytest.raises(QueryError, match="no server is left") as caught:
        await text("It is", bad[:3])
    assert caught.value.kind is FailureKind.NAN


async def test_characters_span_tokens_and_the_text_ends_at_its_limit_or_its_end():
    standard = standard_vocabulary()
    parts = standard.encode("地")
    assert len(parts) > 1
    ending = (*standard.encode(" end"), standard.eos, *standard.encode(" more"))
    async with serving(says(*({(part,): 1.0} for part in parts), {ending: 1.0})) as server:
        pieces = generate("", server.endpoint)
        assert [piece async for piece in pieces] == ["地", " end"] and pieces.finish_reason == "end"
    async with serving(says({" a b c": 1.0})) as server:
        assert await text("x " * 5_000, server.endpoint, max_tokens=4) == " a b c a"


async def test_sampling_follows_the_probabilities_and_repeats_with_its_seed():
    async with serving(says({" a": 0.6, " b": 0.2})) as server:
        first = await text("x", server.endpoint, max_tokens=200, temperature=1, seed=1)
        assert first.count("a") == pytest.approx(150, abs=20)
        assert first.startswith(await text("x", server.endpoint, max_tokens=20, temperature=1, seed=1))
        assert await text("x", server.endpoint, max_tokens=5, temperature=1e-9) == " a" * 5


async def test_a_peers_text_cannot_command_the_terminal(network):
    await network.serve(says({"\x1b[2J\n[bold]é": 1.0}, {(standard_vocabulary().eos,): 1.0}))
    assert (await query("x")).stdout == "\\x1b[2J\n[bold]é\n"


@pytest.mark.slow
async def test_the_command_says_what_to_do_with_no_server_and_with_no_stake(network):
    result = await query("x")
    assert (result.returncode, result.stdout) == (2, "") and "core_server gpt2" in result.stderr
    server = await network.serve(Honest(), admission=Admission(Policy(open=False)))
    result = await query("x", "--address", server.endpoint.address)
    assert result.returncode == 1 and "--wallet.hotkey" in result.stderr and "Traceback" not in result.stderr
