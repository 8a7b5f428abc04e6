"""Whole comparisons of cheap servers, over gRPC."""

import asyncio
import hashlib
import re
import socket
from unittest.mock import Mock

import numpy as np
import pytest

from neurons.check.findings import Findings
from neurons.commands.check import Check
from neurons.compare import Result, entrants, verify
from neurons.compare.verification import check_result
from neurons.sampling.pools import Pools
from neurons.views.comparison import wording
from protocol import Hotkey
from protocol.errors import FailureKind, InputError, QueryError
from protocol.rpc.admission import Admission, Policy
from protocol.synapse import Vocabulary
from tests.learners import write_records
from tests.peers import UNSEEN_TEXT, Honest
from tests.vendors import SHORT_ROWS, UNIFORM, contest, entrant, vendors, write_text


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt")


def verdicts(result):
    return {(pair.first, pair.second): pair.verdict for pair in result.pairs}


def says(words):
    return lambda record: words in record["message"]


class Breaking(Honest):
    """It calls `event` in mid-stream, in its `nth` challenge."""

    def __init__(self, nth, event, **options):
        super().__init__(**options)
        self.left, self.event = nth, event

    def stream(self, contexts, stake):
        predictor = super().stream(contexts, stake)
        self.left -= 1
        if not self.left:
            predictor.advance = lambda *_: self.event()
        return predictor


@pytest.mark.slow
async def test_three_servers_are_ordered_by_the_bits_that_they_really_paid(text, tmp_path):
    services = [Honest(0.5, "poor"), Honest(0.8, "fair"), Honest(1, "good")]
    async with vendors(*services) as servers:
        result = await contest(servers, text)
    assert (result.stopped, result.rows, result.assumes_no_collusion) == ("decided", 128, True)
    assert verdicts(result) == dict.fromkeys([("good", "fair"), ("good", "poor"), ("fair", "poor")], "better")
    assert [each.signed for each in result.entrants] == [True] * 3

    whole, good = text.read_bytes(), services[2]
    records = [row for challenge in result.challenges for row in challenge.rows]
    nats, sizes = np.zeros((2, 4))
    for context, record in zip(good.contexts, records, strict=True):
        ends = (
            at + len(context.encode()) for at in range(len(whole)) if whole.startswith(context.encode(), at)
        )
        spans = (whole[end : end + record.span_bytes] for end in ends)
        span = next(span for span in spans if hashlib.sha256(span).hexdigest() == record.span).decode()
        [losses] = good.token_losses([good.tokenizer.encode(context)], [good.tokenizer.encode(span)])
        nats[record.stratum] += losses.sum()
        sizes[record.stratum] += record.span_bytes
    assert result.entrants[0].bpb == pytest.approx(
        nats / np.log(2) / sizes @ result.terms.pools[""].shares, rel=1e-4
    )
    assert result.entrants[0].shown == result.bytes + sum(len(context.encode()) for context in good.contexts)

    result.save(tmp_path / "result.json")
    assert verify(tmp_path / "result.json", text) == result
    saved = (tmp_path / "result.json").read_text()
    assert not any(context in saved for context in good.contexts)


@pytest.mark.slow
async def test_twins_are_level_and_a_later_comparison_sends_other_rows(text):
    async with vendors(Honest(), Honest()) as servers:
        first = await contest(servers, text, stream=SHORT_ROWS | {"rows": 128})
        second = await contest(servers, text, max_bytes=9_000, stream=SHORT_ROWS | {"rows": 128})
    assert (first.stopped, first.rows, first.pairs[0].verdict, first.pairs[0].gap) == (
        "decided",
        256,
        "level",
        0,
    )
    assert [each.name for each in first.entrants] == [f"bigram at {s.endpoint.address}" for s in servers]
    assert (second.stopped, second.pairs[0].verdict) == ("limit", "undecided")
    assert wording.extent(second).startswith("Stopped at its limit of 9 kB shown after")
    assert 8_800 < second.entrants[0].shown <= 9_000
    assert re.search(r"settling bigram.* would take a run on about 2[01] kB", str(second))
    spans = [row.span for result in (first, second) for each in result.challenges for row in each.rows]
    assert len(set(spans)) == len(spans)


@pytest.mark.slow
async def test_domains_are_dealt_evenly_and_one_that_runs_out_keeps_its_figure(text, tmp_path):
    small = write_text(tmp_path / "small.txt", 70_000, 2_400)
    async with vendors(Honest(1, "good"), Honest(0.5, "poor")) as servers:
        result = await contest(servers, {"large": text, "small": small})
    assert [row.domain for row in result.challenges[0].rows] == ["large"] * 16 + ["small"] * 16
    [pair] = result.pairs
    assert (result.stopped, pair.verdict, pair.domains["large"].verdict) == ("text", "better", "better")
    assert (pair.domains["small"].verdict, 16 < pair.domains["small"].rows <= 31) == ("undecided", True)
    assert pair.gap == pytest.approx((pair.domains["large"].gap + pair.domains["small"].gap) / 2)


@pytest.mark.slow
async def test_a_server_that_dies_in_mid_stream_has_failed_and_the_others_finish(text):
    async def die():
        await asyncio.shield(servers[0].axon.stop())

    async with vendors(
        Breaking(3, die, skill=0.5, model="dying"), Honest(model="a"), Honest(model="b")
    ) as servers:
        result = await contest(servers, text, stream=SHORT_ROWS | {"rows": 64})
    assert result.stopped == "decided"
    assert verdicts(result) == {("a", "b"): "level", ("a", "dying"): "undecided", ("b", "dying"): "undecided"}
    dying = result.entrants[2]
    assert (dying.status, dying.rows, dying.bpb > result.entrants[0].bpb) == ("failed", 128, True)
    check_result(result)


@pytest.mark.slow
async def test_a_server_that_falls_silent_fails_and_a_time_limit_cuts_a_challenge_short(text, monkeypatch):
    async with vendors(Breaking(1, asyncio.Event().wait), Honest()) as servers:
        limited = await contest(servers, text, max_seconds=0.5)
    assert (limited.stopped, limited.rows, wording.headline(limited)) == ("limit", 0, "There is no verdict.")
    assert wording.extent(limited).startswith("Stopped at its limit of 0.5 s after")
    assert [each.signed for each in limited.entrants] == [False, False]  # they would have, and did not
    check_result(limited)
    monkeypatch.setattr(entrants, "TURN_SECONDS", 2)
    monkeypatch.setattr(entrants, "TURN_SECONDS_A_BYTE", 0)
    monkeypatch.setattr(entrants, "READ_SECONDS_A_BYTE", 0)
    async with vendors(Breaking(1, asyncio.Event().wait)) as servers:
        silent = await contest(servers, text)
    assert (silent.stopped, silent.entrants[0].failure) == ("failed", "timeout: no answer within 2 s")
    assert silent.entrants[0].shown > 0


@pytest.mark.slow
async def test_a_busy_server_is_tried_again_and_one_alone_is_measured_to_the_margin(text):
    class Crowded(Admission):
        busy = False

        def admit(self, *args, **options):
            self.busy = not self.busy
            if self.busy:
                raise QueryError(FailureKind.BUSY, "every other call is turned away")
            return super().admit(*args, **options)

    async with vendors(Honest(), admission=Crowded(Policy())) as servers:
        result = await contest(servers, text, margin=0.5, stream=SHORT_ROWS | {"rows": 33})
    assert (result.stopped, result.rows, result.pairs) == ("decided", 132, [])
    assert len(servers[0].service.contexts) == 132
    assert result.entrants[0].bpb_ci < 0.5


@pytest.mark.slow
async def test_spent_text_is_known_under_another_name_and_is_sent_again_only_on_request(text, tmp_path):
    small = write_text(tmp_path / "small.txt", 70_000, 6_000)
    async with vendors(Honest(), Honest()) as servers:
        first = await contest(servers[:1], small, max_bytes=5_400)
        sent = len(servers[0].service.contexts)
        with pytest.raises(InputError, match=r"in the domain again: \d+ rows, .* never sent again"):
            await contest(servers, {"large": text, "again": small})
        assert len(servers[0].service.contexts) == sent
        late = await contest(servers[1:], small, max_bytes=5_400, dataset={"reuse": True})
    assert (first.reused_text, late.reused_text, late.rows > 60) == (False, True, True)
    assert any("Text was reused" in note for note in wording.caveats(late))


@pytest.mark.slow
async def test_two_comparisons_at_once_share_no_row(text):
    async with vendors(Honest(), Honest()) as servers:
        results = await asyncio.gather(
            *(contest([each], text, max_bytes=25_000, dataset={"seed": 1}) for each in servers)
        )
    first, second = ({row.span for each in result.challenges for row in each.rows} for result in results)
    assert min(len(first), len(second)) > 250 and not first & second


@pytest.mark.slow
async def test_a_cut_by_longest_match_is_recorded_and_loses_no_contest_that_it_could_have_lost(text):
    services = [Honest(1, "declared"), Honest(1, "undeclared"), Honest(0.05, "poor")]
    for service in services[1:]:
        service.vocabulary = Vocabulary(service.vocabulary.tokens, undeclared_cut=True)
    async with vendors(*services) as servers:
        result = await contest(servers, text, stream=SHORT_ROWS | {"rows": 128})
    close, clear = result.pairs[:2]
    assert [each.undeclared_cut for each in result.entrants] == [False, True, True]
    assert close.gap - close.gap_ci > result.margin
    assert (result.stopped, close.verdict, clear.verdict) == ("tokenizer", "undecided", "better")
    assert "which a cut by longest match could have caused" in str(result)
    check_result(result)


@pytest.mark.slow
async def test_the_built_in_text_gives_no_verdict_unless_it_is_asked_for():
    async with vendors(Honest()) as servers:
        with pytest.raises(InputError, match=r"built-in text, which is public.*--dataset\.reuse"):
            await contest(servers, [])
        trial = await contest(servers, [], max_bytes=1_000, dataset={"reuse": True})
    assert any("Public, so that any entrant may have seen it" in note for note in wording.caveats(trial))


async def test_beyond_loopback_a_server_must_be_named_by_its_hotkey(text, monkeypatch):
    monkeypatch.setattr("neurons.config.caller.is_loopback", lambda host: False)
    async with vendors(Honest()) as [server]:
        address = server.endpoint.address
        with pytest.raises(
            InputError, match=f"hotkey that answered is {server.key}.* write {server.key}@{address}"
        ):
            await contest([address], text)
        with pytest.raises(InputError, match=f"hotkey that answered is {server.key}"):
            await Check.parse([f"--address={address}", f"--dataset.path={text}"]).examine(Findings())
    assert server.service.contexts == server.service.queries == []


async def test_a_full_disk_ends_the_run_with_what_was_done(text, monkeypatch):
    def deal_once(*args, deal=Pools.deal):
        monkeypatch.setattr(Pools, "deal", Mock(side_effect=OSError("disk full")))
        return deal(*args)

    monkeypatch.setattr(Pools, "deal", deal_once)
    monkeypatch.setattr(Result, "save", Mock(side_effect=OSError("disk full")))
    async with vendors(Honest()) as servers:
        result = await contest(servers, text)
    assert (result.stopped, result.rows) == ("failed", 32)
    check_result(result)


def test_a_name_is_a_server_only_if_it_is_written_as_one_and_is_no_folder(tmp_path):
    (tmp_path / "step:100").mkdir()
    for name in ("gpt2", "org/model@v1.2", "predictor.py:Model2", "model.gguf", f"{tmp_path}/step:100"):
        assert not entrants.is_server(name)
    key = Hotkey.generate().address
    assert entrants.is_server(f"{key}@[::1]:8091")


@pytest.mark.slow
async def test_a_mistake_is_named_before_any_text_is_sent(text, tmp_path):
    (tmp_path / "empty").mkdir()
    closed = Admission(Policy(allow=frozenset([Hotkey.generate().address])))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with vendors(Honest()) as [good], vendors(Honest(), admission=closed) as [denying]:
            for others, given, settings, complaint in [
                ([f"127.0.0.1:{unused.getsockname()[1]}"], text, {}, "does not answer"),
                ([f"{good.key}@{denying.endpoint.address}"], text, {}, "not by the hotkey that was asked"),
                ([f"5Ftypo@{good.endpoint.address}"], text, {}, "is not a hotkey"),
                (["127.0.0.1:99999"], text, {}, "is not HOST:PORT"),
                ([f"{good.key}@127.0.0.1"], text, {}, "is not HOST:PORT"),
                (["127.0.0.1"], text, {}, "is not HOST:PORT"),
                ([denying], text, {}, "denies you .* --neuron.allow 5"),
                ([good.endpoint.address], text, {}, "are one server"),
                ([], {"prose": text, "code": tmp_path / "empty"}, {}, "the domain code: no usable text"),
                ([], text, {"dataset": {"domains": ["a=b"]}}, "not both"),
                ([], write_text(tmp_path / "short.txt", size=2_000), {}, "too little text: 25 rows"),
                ([], text, {"max_bytes": 100}, "too little for any figure"),
                ([], text, {"margin": 0}, "--compare.margin"),
            ]:
                with pytest.raises(InputError, match=complaint):
                    await contest([entrant(good), *others], given, **settings)
    assert good.service.contexts == denying.service.contexts == []


async def test_every_entrant_that_cannot_enter_is_named_at_once(text, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        bad = [f"127.0.0.1:{unused.getsockname()[1]}", str(tmp_path / "none.gguf"), "127.0.0.1:99999"]
        async with vendors(Honest()) as [good]:
            with pytest.raises(InputError, match="3 entrants cannot enter") as raised:
                await contest([bad[0], good, *bad[1:]], text)
    assert [name in line for name, line in zip(bad, str(raised.value).splitlines()[1:], strict=True)] == [
        True
    ] * 3
    assert good.service.contexts == []


async def test_one_document_many_times_counts_once_and_near_copies_are_said(tmp_path):
    page = UNSEEN_TEXT[:400]
    same = write_records(tmp_path / "same.jsonl", [{"text": page}] * 300)
    near = write_records(
        tmp_path / "near.jsonl", [{"text": page.replace(" the ", f" {at} ")} for at in range(100)]
    )
    (tmp_path / "model.py").write_text(UNIFORM)
    with pytest.raises(InputError, match=r"too little text: \d rows.* Repeated text counts once"):
        await contest([f"{tmp_path}/model.py:Uniform"], same)
    result = await contest([f"{tmp_path}/model.py:Uniform"], near, stream={"span_bytes": 512})
    assert "are near-copies of others" in str(result)
