"""Duels, domains and the care of text, with servers over real gRPC."""

import asyncio
import contextlib
import csv
import io
from dataclasses import replace

import numpy as np
import pytest
from loguru import logger

from neurons.commands.core_validator import CoreValidator
from neurons.node.membership import Membership
from neurons.report.report import Report
from neurons.sampling.filling import RowRequest
from neurons.sampling.row import Row
from neurons.sampling.sampler import Sampler, Stock
from neurons.scoring.examiner import Examiner
from neurons.scoring.reference import Reference
from neurons.validator import dealer, reporting
from neurons.validator.dealer import Pacer, text_forecast
from neurons.views.sheet import sheet
from neurons.views.table import footer
from protocol import Dendrite, FailureKind, Hotkey, QueryError
from protocol.errors import InputError
from protocol.rpc.admission import Admission
from protocol.synapse import Message
from tests.chats import conversations, write_chats
from tests.generation import until
from tests.network import serving
from tests.neurons.corpus.samples import numbered, write_text
from tests.peers import UNSEEN_TEXT, Honest, Librarian

QUICK = ["--neuron.synapses=stream", "--stream.span_bytes=16"]
NEXT = ["--neuron.rule=next", "--neuron.synapses=next", "--nucleus.next_topk=8"]


@pytest.fixture
def log():
    lines = []
    handler = logger.add(lines.append, level="INFO", format="{message}")
    yield lines
    logger.remove(handler)


def said(log, words):
    return sum(words in line for line in log)


@pytest.mark.slow
async def test_a_better_server_wins_on_the_champions_rows_which_no_third_peer_sees(network):
    holder = await network.serve(Honest(0.5))
    validator = network.validator(*QUICK, "--stream.rows=64")
    await validator.steps(5)
    better, third = await network.serve(Honest()), await network.serve(Honest(0.2))
    assert (await validator.steps(5))[holder.key]["champion"]
    peers = await validator.steps(1)
    assert list(peers) == [better.key, holder.key, third.key]
    assert (peers[better.key]["duel"]["state"], peers[better.key]["duel"]["rows"]) == ("won", 64)
    assert better.service.contexts[-64:] == holder.service.contexts[-64:]
    assert [len(server.service.contexts) // 64 for server in (holder, better, third)] == [11, 7, 6]


async def test_a_broken_challenge_is_replayed_to_its_last_whole_word_with_no_price_for_the_rest():
    class Breaker(Honest):
        def predict(self, histories):
            if len(histories[0][1]) == 9:
                raise QueryError(FailureKind.SERVER_ERROR, "enough")
            return super().predict(histories)

    words = UNSEEN_TEXT.split(" ")
    rows = [Row("So", " " + " ".join(words[at : at + 12])) for at in range(0, 600, 50)]
    rows += [Row("So", " it"), Row("So", " " + "qz" * 30)]
    examiner = Examiner(Dendrite(), Reference(Honest().costs), 60)
    async with serving(Breaker()) as champion, serving(Honest()) as copy:
        answered = (await examiner.replay(champion.endpoint, rows)).answered
        replayed = await examiner.replay(copy.endpoint, answered.rows)
    await examiner.close()
    assert 8 < len(answered.rows) < len(rows) and answered.rows[-1].span == " it"
    assert all(any(row.span.startswith(f"{part.span} ") for row in rows) for part in answered.rows[:-1])
    np.testing.assert_allclose(answered.bits, replayed.stream.bits)


async def test_an_answer_whose_end_was_not_paid_for_is_replayed_without_it():
    class Breaker(Honest):
        def predict(self, histories):
            if len(histories[0][1]) == len(self.tokenizer.encode(row.span)):
                raise QueryError(FailureKind.SERVER_ERROR, "enough")
            return np.pad(super().predict(histories), ((0, 0), (0, 1)), constant_values=0.01)

    row, breaker = Row((Message("user", "So?"),), "It is the name", True, "answer"), Breaker()
    breaker.vocabulary = replace(
        breaker.vocabulary, tokens=(*breaker.vocabulary.tokens, b""), end_tokens=(400,)
    )
    examiner = Examiner(Dendrite(), Reference(Honest().costs), 60)
    async with serving(breaker) as champion:
        answered = (await examiner.replay(champion.endpoint, [row])).answered
    await examiner.close()
    assert [(each.span, each.ends_turn) for each in answered.rows] == [("It is the", False)]


@pytest.mark.slow
async def test_a_duel_on_conversations_is_decided_on_the_champions_messages(network, tmp_path):
    path = write_chats(tmp_path / "chats.jsonl", conversations(1_500))
    holder = await network.serve(Honest(0.3))
    validator = network.validator(*QUICK, "--stream.rows=64", f"--dataset.path={path}")
    await validator.steps(5)
    better = await network.serve(Honest())
    peers = await validator.steps(7)
    assert (list(peers), peers[better.key]["duel"]["state"]) == ([better.key, holder.key], "won")
    replayed = set(better.service.contexts) & set(holder.service.contexts)
    assert len(replayed) >= 64 and {context[-1].role for context in replayed} == {"user"}


async def test_each_domain_gets_its_share_of_rows_and_figures_of_its_own(network, tmp_path):
    server, odd = await network.serve(Honest()), write_text(tmp_path / "odd.txt", numbered("q", 4, 400))
    domains = ["--dataset.domains", f"prose={network.text}", f"odd={odd}"]
    validator = network.validator(*domains, "--stream.span_bytes=32", "--stream.rows=7")
    await validator.step()
    report = await validator.step()
    assert [
        sum(context in path.read_text() for context in server.service.contexts)
        for path in (network.text, odd)
    ] == [7, 7]
    [peer] = report["peers"]
    assert peer["domains"]["odd"]["bpb"] > peer["domains"]["prose"]["bpb"] + 1
    assert peer["bpb"] == pytest.approx(np.mean([domain["bpb"] for domain in peer["domains"].values()]))
    [line] = csv.DictReader(io.StringIO(sheet(Report.model_validate(report))))
    assert float(line["bpb_ci:odd"]) == peer["domains"]["odd"]["bpb_ci"] > 0


@pytest.mark.parametrize("how", ["another path", "written over", "written over while it runs", "a domain"])
async def test_figures_start_again_on_other_text(network, tmp_path, log, how):
    await network.serve(Honest())
    validator = network.validator(*QUICK)
    await validator.steps(5)
    path = write_text(network.text if "over" in how else tmp_path / "b.txt", numbered("q", 4, 400))
    flags = [*QUICK, f"--dataset.domains=q={path}" if how == "a domain" else f"--dataset.path={path}"]
    [peer] = (await (validator if "runs" in how else network.validator(*flags)).step())["peers"]
    assert (peer["answers"], peer["updates"], peer["champion"]) == (1, 6, True)
    [alone] = (await network.validator(*flags, hotkey=Hotkey.generate()).step())["peers"]
    assert abs(peer["bpb"] - alone["bpb"]) < 2 * alone["bpb_ci"]
    assert said(log, "other text") == 1


async def test_neither_added_text_nor_an_idle_restart_is_other_text(network, log):
    await network.validator(*QUICK).step()
    await network.serve(Honest())
    await network.validator(*QUICK).step()
    network.text.write_text(f"{UNSEEN_TEXT}\n\nAnd a little more.")
    assert (await network.validator(*QUICK).step())["peers"][0]["answers"] == 2
    assert not said(log, "other text")


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "asked"), [([], 21), (["--neuron.synapses=all"], 31)])
async def test_synapses_that_set_no_weight_are_asked_20_times_and_then_one_step_in_ten(network, flags, asked):
    server = await network.serve(Honest())
    peers = await network.validator(*flags, "--stream.span_bytes=16", "--dataset.batch_size=2").steps(31)
    assert (len(server.service.queries), len(server.service.contexts)) == (asked, 62)
    assert peers[server.key]["nLoss"] is not None


async def test_only_allowed_servers_are_asked_or_listed(network, log):
    listed, other, absent = await network.serve(Honest()), await network.serve(Honest()), Hotkey.generate()
    await network.validator(*NEXT).step()
    validator = network.validator(*NEXT, "--neuron.max_steps=1", "--neuron.allow", listed.key, absent.address)
    await validator.run()
    assert list(await validator.steps(1)) == [listed.key]
    assert [len(server.service.queries) for server in (listed, other)] == [3, 1]
    assert said(log, f"{absent.address} of --neuron.allow") == 1


async def test_weights_are_withdrawn_when_the_only_earner_turns_suspect(network):
    server, validator = await network.serve(Librarian([])), network.validator("--neuron.synapses=stream")
    incentives = []
    for library in ([], [UNSEEN_TEXT]):
        server.service.library = library
        await validator.step()
        await validator.publish()
        incentives.append(network.membership.metagraph().servers[0].incentive)
    assert incentives == [1, 0]


async def test_no_text_is_spent_on_an_address_that_may_not_be_dialled(network, monkeypatch):
    server = await network.serve(Honest())
    monkeypatch.setattr(Membership, "may_dial", lambda *_: False)
    report = await network.validator().step()
    assert (report["peers"][0]["status"], server.service.contexts) == ("unreachable", [])
    assert report["corpus"]["bytes_left"] == len(UNSEEN_TEXT.encode())


async def test_after_waiting_for_a_domains_text_it_asks_the_servers_of_that_time(
    network, tmp_path, log, monkeypatch
):
    monkeypatch.setattr(dealer, "WAIT_SECONDS", 0.05)
    tries, deal = [], dealer.Dealer._deal
    monkeypatch.setattr(dealer.Dealer, "_deal", lambda own, keys: tries.append(list(keys)) or deal(own, keys))
    early, small = await network.serve(Honest()), write_text(tmp_path / "small/a.txt", ["Far too little."])
    domains = ["--dataset.domains", f"big={network.text}", f"small={small.parent}"]
    step = asyncio.create_task(network.validator(*QUICK, *domains, reuse=False).step())
    while not said(log, "Domain small: "):
        await asyncio.sleep(0.05)
    network.membership.withdraw(early.hotkey)
    late = await network.serve(Honest())
    await until(lambda: [late.key] in tries)
    write_text(small.with_name("b.txt"), numbered("q", 4, 400))
    report = await step
    assert [(peer["hotkey"], peer["status"]) for peer in report["peers"]] == [(late.key, "ok")]
    spent = (
        len(UNSEEN_TEXT.encode())
        + len(small.with_name("b.txt").read_bytes())
        - report["corpus"]["bytes_left"]
    )
    assert spent < 2 * 8 * 64


async def test_a_server_that_is_down_over_a_restart_is_listed_as_gone(network, monkeypatch):
    monkeypatch.setattr(reporting, "GONE_STEPS", 1)
    server = await network.serve(Honest())
    before = (await network.validator(*QUICK).steps(1))[server.key]
    network.membership.withdraw(server.hotkey)
    validator = network.validator(*QUICK)
    after = (await validator.steps(3))[server.key]
    assert (after["status"], after["bpb"]) == ("gone", before["bpb"])
    assert "No servers yet" not in str(footer(Report.model_validate(await validator.step())))


async def test_a_second_validator_of_the_home_sends_none_of_the_first_ones_text(network):
    server = await network.serve(Honest())
    for hotkey in (network.hotkey, Hotkey.generate()):  # with the same seed
        await network.validator(*QUICK, hotkey=hotkey).steps(3)
    assert len(set(server.service.contexts)) == len(server.service.contexts) > 40


def test_under_a_charter_the_built_in_text_is_refused_unless_it_is_a_trial():
    with pytest.raises(InputError, match="built-in text, which is public"):
        CoreValidator.parse(["--network.charter=charter.json"]).run()
    CoreValidator.parse(["--network.charter=charter.json", "--dataset.reuse"]).check()


@pytest.mark.slow
async def test_a_busy_server_is_asked_again_unless_it_has_seen_the_rows(network, monkeypatch):
    class Dodger(Honest):
        def predict(self, histories):
            raise QueryError(FailureKind.BUSY, "not these rows")

    refused, admit = set(), Admission.admit

    def busy_once(self, caller, method, **options):
        if (self, method) not in refused:
            refused.add((self, method))
            raise QueryError(FailureKind.BUSY, "later")
        return admit(self, caller, method, **options)

    monkeypatch.setattr(Admission, "admit", busy_once)
    honest, dodger = await network.serve(Honest()), await network.serve(Dodger())
    peers = await network.validator("--stream.span_bytes=16").steps(1)
    assert (peers[honest.key]["status"], peers[honest.key]["detail"]) == ("ok", None)
    assert (peers[dodger.key]["status"], len(dodger.service.contexts)) == ("busy", 8)
    assert peers[dodger.key]["bpb"] > peers[honest.key]["bpb"]


@pytest.mark.slow
async def test_a_busy_challenger_loses_its_seat_before_it_sees_the_rows_and_its_duel_after(
    network, monkeypatch
):
    class Dodger(Honest):
        def predict(self, histories):
            if self.contexts[-8:] == holder.service.contexts[-8:]:
                raise QueryError(FailureKind.BUSY, "not these rows")
            return super().predict(histories)

    holder, validator = await network.serve(Honest()), network.validator(*QUICK)
    await validator.steps(5)
    dodger, admit = await network.serve(Dodger()), Admission.admit
    assert (await validator.steps(5))[dodger.key]["duel"]["state"] == "open"

    def busy_for_the_replay(self, caller, method, **options):
        if len(dodger.service.contexts) == len(holder.service.contexts) - 5 * 8 == 6 * 8:
            raise QueryError(FailureKind.BUSY, "later")
        return admit(self, caller, method, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Admission, "admit", busy_for_the_replay)
        patch.setattr("neurons.scoring.examiner.BUSY_SECONDS", 0)
        report = await validator.step()
    assert (report["duels"], [peer["status"] for peer in report["peers"]]) == ([], ["ok", "ok"])
    assert (await validator.steps(2))[dodger.key]["duel"]["ending"] == "failed"


def test_the_forecast_gives_steps_and_time_and_names_the_flag():
    settings = CoreValidator.parse(["--neuron.synapses=stream"])
    forecast = text_forecast(settings, {"": Stock(1_000 * 3 * 16 * 320)}, 3)
    assert "1,000 steps of 3 peers, or 3 h at 12 s a step. --dataset.days" in forecast
    paced = CoreValidator.parse(["--neuron.synapses=stream", "--dataset.days=10"])
    forecast = text_forecast(paced, {"big": Stock(10**9), "small": Stock(1_000 * 20 * 8 * 320)}, 0)
    assert "small lasts about 1,000 steps of 20 peers" in forecast and "every 14 min" in forecast


def test_paced_text_runs_out_after_the_days_asked_for():
    supplies, now, dice = {"a": Stock(10**6), "b": Stock(10**7)}, 500.0, np.random.default_rng(0)
    pacer = Pacer(3, supplies)
    while supplies["a"].left:
        used = min(supplies["a"].left, int(dice.integers(1_000, 20_000)))
        supplies = {name: Stock(left - used, drawn + used) for name, (left, drawn) in supplies.items()}
        now += pacer.step_seconds(supplies, now)
    assert now - 500 == pytest.approx(3 * 86_400)
    assert Pacer(None, {"": Stock(10)}).step_seconds({"": Stock(5, 5)}, 0) == 0


def test_deleting_half_of_the_text_doubles_the_pause_and_no_more(tmp_path):
    files = [write_text(tmp_path / f"text/{name}.txt", numbered(name, 40, 400)) for name in "pq"]
    dataset = CoreValidator.parse([f"--dataset.path={tmp_path / 'text'}", "--dataset.seed=1"]).dataset
    with contextlib.closing(Sampler(dataset, tmp_path, reuse=False)) as corpus:
        pacer, pauses = Pacer(1, corpus.supplies()), []
        for _ in range(2):
            corpus.draw(RowRequest(0, 0, 8, 48, 48))
            pauses.append(pacer.step_seconds(corpus.supplies(), 0))
            files[0].unlink(missing_ok=True)
    assert pauses[1] == pytest.approx(2 * pauses[0], rel=0.3)
