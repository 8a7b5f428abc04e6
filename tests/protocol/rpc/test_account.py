"""What a server offers, what a quota lets through, and what its account keeps."""

import asyncio
import contextlib
import random
import shutil
import sqlite3

import numpy as np
import pytest

from neurons.scoring.stream import BitCounter, play
from protocol import Dendrite, FailureKind, Hotkey, Query, QueryError
from protocol.formats import Damaged
from protocol.identity import verify
from protocol.rpc import account as accounts
from protocol.rpc.account import Account, read_usage
from protocol.rpc.admission import Admission, Policy
from protocol.rpc.generation import FinishReason, GenerationRequest, Piece
from protocol.rpc.quiz import Quiz
from protocol.rpc.receipts import Ticket
from protocol.synapse import OFFERS, Asked, Message
from tests.generation import Scripted, until
from tests.network import serving
from tests.peers import UNSEEN_TEXT, Declared, Honest, Pupil
from tests.vendors import contest, write_text

BUYER = Hotkey.generate()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "account.sqlite"


@contextlib.asynccontextmanager
async def vendor(path, quota=None, offers=OFFERS, service=None, caller=BUYER, **options):
    admission = Admission(Policy(allow=frozenset([BUYER.address]), offers=frozenset(offers)))
    with contextlib.closing(Account(path, "bigram", [BUYER.address], quota)) as account:
        async with (
            serving(service or Honest(), admission=admission, account=account, **options) as server,
            Dendrite(caller).connect(server.endpoint) as line,
        ):
            server.admission = admission
            yield server, line


async def score(line, service, rows):
    contexts, tokenizer = [context for context, _ in rows], Declared(service.vocabulary)
    counter = BitCounter([tokenizer.cut(*row) for row in rows])
    async with line.stream(
        service.vocabulary, size=counter.stream_size(service.vocabulary, contexts)
    ) as stream:
        await play(stream, service.vocabulary, contexts, counter)


async def generate(line):
    return [piece async for piece in line.generate(GenerationRequest(["A secret"], 5))]


@pytest.mark.parametrize("offer", OFFERS)
async def test_a_server_answers_what_it_offers_and_names_the_flag_for_the_rest(path, offer):
    generator = Scripted.saying("yes")
    async with vendor(path, offers=[offer], generator=generator) as (server, line):
        calls = {
            "score": lambda: score(line, server.service, [("A", " secret")]),
            "topk": lambda: line.forward(Query(np.array([[1, 2]]), 3)),
            "generate": lambda: generate(line),
        }
        assert line.offers == {offer}
        await calls.pop(offer)()
        for other, call in calls.items():
            flag = " ".join(sorted([offer, other], key=["score", "topk", "generate"].index))
            with pytest.raises(QueryError, match=f"^not offered: .* --neuron.offer {flag}$"):
                await call()
        line.offers = frozenset(OFFERS)  # as a caller that pays the greeting no heed
        for call in calls.values():
            with pytest.raises(QueryError, match="refused what its greeting offers"):
                await call()
    assert len(server.service.contexts + server.service.queries + generator.requests) == 1


async def test_a_caller_that_is_not_listed_hears_of_the_list_before_the_offer_and_learns_no_quota(path):
    async with vendor(path, 5_000, ["score"], caller=Hotkey.generate()) as (_, line):
        for call in (generate(line), line.allowance(), line.vocabulary()):
            with pytest.raises(QueryError, match=r"^denied: .* --neuron.allow"):
                await call
    assert read_usage(path) == []


async def test_a_quota_is_charged_the_bytes_of_the_text_and_outlives_a_restart(path):
    rows = [(UNSEEN_TEXT[at : at + 100], UNSEEN_TEXT[at + 100 : at + 600] + " é") for at in (0, 900, 2_000)]
    size = sum(len((context + span).encode()) for context, span in rows)
    async with vendor(path, 5_000) as (server, line):
        await score(line, server.service, rows)
        assert (await line.allowance())[0] == 5_000 - size
    async with vendor(path, 5_000) as (server, line):
        await score(line, server.service, rows)
        with pytest.raises(QueryError, match=r"^over quota: this needs 2,048 .* --neuron.quota_bytes"):
            await score(line, server.service, rows)
        assert len(server.service.contexts) == len(rows)
    [usage] = read_usage(path)
    assert (usage["hotkey"], usage["bytes"], usage["quota_left"]) == (
        BUYER.address,
        2 * size,
        5_000 - 2 * size,
    )
    async with vendor(path) as (_, line):
        assert (await line.allowance())[0] is None


async def test_a_kill_in_mid_stream_gives_nothing_back(path, tmp_path):
    async with vendor(path, 5_000) as (server, line):
        async with line.stream(server.service.vocabulary, size=3_000):
            shutil.copy(path, tmp_path / "killed.sqlite")
        await until(lambda: not server.admission.streams)
    assert read_usage(tmp_path / "killed.sqlite")[0]["quota_left"] == 5_000 - 3_072
    assert read_usage(path)[0]["quota_left"] == 5_000


class Watched(Honest):
    """Counts what it reads and predicts. Its last token has no bytes."""

    def __init__(self):
        super().__init__()
        self.vocabulary = type(self.vocabulary)((*self.vocabulary.tokens[:-1], b""))
        self.work = 0

    def predict(self, histories):
        for context, named in histories:
            self.work += max(1, len(self.vocabulary.tokens[named[-1]])) if named else max(1, len(context)) + 1
        return np.ones((len(histories), 400))


@pytest.mark.parametrize("seed", range(3))
async def test_streams_that_overlap_understate_or_are_abandoned_never_pass_the_quota(path, seed):
    dice, service, quota, endings = random.Random(seed), Watched(), 12_000, set()

    async def one_stream(line):
        rows = dice.choice([16, 64, 200])
        async with line.stream(service.vocabulary, size=dice.choice([0, 1, 1, 2_000])) as stream:
            await stream.start(["x" * dice.choice([0, 0, 3])] * rows)
            for _ in range(dice.choice([0, 2, 30])):
                await stream.within(np.zeros(rows, int))
                await stream.advance(np.full(rows, dice.choice([399, 399, 300])), np.ones(rows, bool))

    async def caller(line):
        while server.admission.streams or (await line.allowance())[0] >= 1_024:
            try:
                await one_stream(line)
                endings.add("abandoned")
            except QueryError as error:
                endings.add(error.kind)

    async with vendor(path, quota, service=service) as (server, line):
        await asyncio.gather(*(caller(line) for _ in range(3)))
        await until(lambda: not server.admission.streams)
    assert {"abandoned", FailureKind.BAD_REQUEST, FailureKind.OVER_QUOTA} <= endings
    assert quota - 1_024 < service.work == read_usage(path)[0]["bytes"] <= quota


async def test_a_role_carries_no_text_past_the_quota(path):
    async with vendor(path, 2_048) as (server, line):
        await score(line, server.service, [((Message("system", "A"), Message("user", "B")), "C")])
        with pytest.raises(QueryError, match="role must be one of system, user, assistant"):
            await score(line, server.service, [((Message("thirty-two bytes, read for free!", ""),), "C")])


async def test_quizzes_that_are_asked_at_once_never_pass_the_quota(path):
    questions = [Asked("1 + 2".ljust(98), ("3", "4"))]  # 100 bytes
    async with vendor(path, 350, service=Pupil()) as (_, line):
        quizzes = [Quiz(questions, bytes(32), Ticket(bytes([at]) * 32, 1)) for at in range(6)]
        replies = await asyncio.gather(*(line.answer(quiz, 10) for quiz in quizzes), return_exceptions=True)
    assert [each.kind for each in replies if isinstance(each, Exception)] == [FailureKind.OVER_QUOTA] * 3
    assert [(each["bytes"], each["quota_left"], each["receipts"]) for each in read_usage(path)] == [
        (300, 50, 3)
    ]


@pytest.mark.parametrize("kind", [FailureKind.OVER_QUOTA, FailureKind.NOT_OFFERED])
async def test_a_server_that_has_seen_the_text_cannot_plead_its_terms(path, kind):
    def plead(histories):
        raise QueryError(kind, "no more")

    async with vendor(path) as (server, line):
        server.service.predict = plead
        with pytest.raises(QueryError, match=r"^bad reply"):
            await score(line, server.service, [("A", " secret")])


async def test_the_account_counts_the_other_offers_too(path):
    script = Scripted("a", "b", Piece(0, "c", 1, 3, finish=FinishReason.END))
    async with vendor(path, generator=script) as (_, line):
        await generate(line)
        await line.forward(Query(np.ones((2, 5), int), 3, 3))
    [usage] = read_usage(path)
    assert [usage[key] for key in ("calls", "bytes", "generated_tokens", "topk_predictions")] == [2, 0, 3, 12]


@pytest.mark.slow
async def test_the_account_keeps_the_receipts_of_the_result_and_none_of_the_text(path, tmp_path):
    with contextlib.closing(Account(path)) as account:
        async with serving(Honest(), account=account) as server:
            result = await contest([server], write_text(tmp_path / "text.txt"), max_bytes=6_000)
    with contextlib.closing(sqlite3.connect(path)) as database:
        kept = database.execute("SELECT statement, signature FROM receipts ORDER BY time").fetchall()
    assert [signature.hex() for _, signature in kept] == [
        c.scores["bigram"].signature for c in result.challenges
    ]
    assert kept and all(verify(server.key, statement.encode(), signature) for statement, signature in kept)
    telling = [context.encode() for context in server.service.contexts if len(context) > 10]
    assert telling and not any(context in path.read_bytes() for context in telling)
    assert read_usage(path)[0]["bytes"] == result.entrants[0].shown


def test_a_crowd_of_strangers_is_forgotten_and_a_caller_that_was_ever_listed_is_not(path, monkeypatch):
    monkeypatch.setattr(accounts, "UNLISTED_KEPT", 3)
    with contextlib.closing(Account(path, listed=["buyer"], quota=10)) as account:
        account.add("buyer", size=7)
    with contextlib.closing(Account(path)) as account:
        for caller in ["buyer", *"abcdef"]:
            account.add(caller, calls=1)
    assert {caller["hotkey"] for caller in read_usage(path)} == {"buyer", *"def"}


async def test_an_account_that_cannot_be_written_lets_no_stream_begin(path):
    async with vendor(path, 5_000) as (server, line):
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("DROP TABLE callers")
        with pytest.raises(QueryError, match="cannot write its account"):
            await score(line, server.service, [("A", " secret")])
    assert not server.service.contexts


def test_a_damaged_account_is_named_and_never_begun_again(path):
    path.write_bytes(b"not a database" * 100)
    for attempt in (Account, read_usage):
        with pytest.raises(Damaged, match="move it aside"):
            attempt(path)
