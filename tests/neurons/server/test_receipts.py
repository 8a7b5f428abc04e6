"""What a server signs in a comparison, and what it will not."""

import hashlib

import numpy as np
import pytest

from neurons.scoring.stream import BitCounter, play
from protocol import Dendrite, Hotkey, QueryError
from protocol.identity import verify
from protocol.rpc import receipts
from protocol.rpc.admission import Admission, Policy
from protocol.rpc.receipts import ClaimedRow, SeriesBook, Ticket, to_microbits
from protocol.vocab.segment import Segment
from tests.peers import Honest
from tests.vendors import vendors

ID = bytes(range(32))
ROWS = [("An object is", " an instance of the class"), ("The statement", " raises an exception é")]


def own_cut(service, context, span):
    tokens = service.tokenizer.encode(span)
    return [Segment(token, len(service.vocabulary.tokens[token])) for token in tokens]


def by_bytes(service, context, span):
    return [Segment(service.vocabulary.tokens.index(bytes([byte])), 1) for byte in span.encode()]


async def challenge(server, dendrite, number=1, cut=own_cut, alter=lambda claim: claim):
    vocabulary = server.service.vocabulary
    counter = BitCounter([cut(server.service, *row) for row in ROWS])
    async with (
        dendrite.connect(server.endpoint) as connection,
        connection.stream(vocabulary, ticket=Ticket(ID, number)) as stream,
    ):
        await play(stream, vocabulary, [context for context, _ in ROWS], counter)
        claim = [
            ClaimedRow("prose", *row, cost)
            for row, cost in zip(ROWS, to_microbits(counter.bits), strict=True)
        ]
        return connection.session, claim, *await stream.receipt(alter(claim))


async def test_a_receipt_covers_the_lines_that_the_manual_gives():
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()

    dendrite = Dendrite()
    async with vendors(Honest()) as [server]:
        session, claim, series, signature = await challenge(server, dendrite)
    lines = ["logitnet/1", "receipt", dendrite.hotkey.address, server.key, digest("bigram")]
    lines += [session.hex(), series.hex(), ID.hex(), "1"]
    for (context, span), row in zip(ROWS, claim, strict=True):
        sizes = f"{len(context.encode())} {len(span.encode())}"
        lines.append(f"{digest('prose')} {digest(context)} {digest(span)} {sizes} {row.microbits}")
        [nats] = server.service.token_losses(
            *([server.service.tokenizer.encode(text)] for text in (context, span))
        )
        assert row.microbits / 1e6 == pytest.approx(nats.sum() / np.log(2), rel=1e-3)
    assert verify(server.key, "\n".join(lines).encode(), signature)


def first_row(**changes):
    return lambda claim: [claim[0]._replace(**changes), *claim[1:]]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cut": by_bytes}, "not its own cut"),
        ({"cut": lambda service, context, span: own_cut(service, context, span)[:-1]}, "not its own cut"),
        ({"alter": first_row(span=" an instance of")}, "not its own cut"),
        ({"alter": first_row(context="Another object is")}, "contexts are not those"),
        ({"alter": lambda claim: claim[:1]}, "contexts are not those"),
        (
            {"alter": lambda claim: [row._replace(microbits=row.microbits + 5_000) for row in claim]},
            "bits differ",
        ),
        ({"alter": first_row(span="")}, "bytes in a span"),
        ({"alter": lambda claim: []}, "rows: 0"),
    ],
)
async def test_a_server_signs_nothing_that_is_unfair_or_untrue(options, reason):
    async with vendors(Honest()) as [server]:
        with pytest.raises(QueryError, match=f"bad request: .*{reason}"):
            await challenge(server, Dendrite(), **options)


async def test_a_number_is_run_once_and_in_order_even_if_its_receipt_was_never_taken():
    def walk_away(claim):
        raise LookupError

    dendrite = Dendrite()
    async with vendors(Honest()) as [server]:
        first = await challenge(server, dendrite, 1)
        with pytest.raises(LookupError):
            await challenge(server, dendrite, 2, alter=walk_away)
        for number in (1, 2, 4):
            with pytest.raises(QueryError, match=f"is 3, not {number}"):
                await challenge(server, dendrite, number)
        assert len(server.service.contexts) == 2 * len(ROWS)
        assert (await challenge(server, dendrite, 3))[2] == first[2]


def test_a_forgotten_comparison_can_only_begin_again_as_another_series(monkeypatch):
    monkeypatch.setattr(receipts, "MAX_COMPARISONS", 1)
    book = SeriesBook()
    first = book.spend("referee", Ticket(ID, 1))
    book.spend("another", Ticket(ID, 1))
    with pytest.raises(QueryError):
        book.spend("referee", Ticket(ID, 2))
    assert book.spend("referee", Ticket(ID, 1)) != first


async def test_a_list_lets_its_callers_in_without_stake_and_keeps_out_the_staked():
    listed, staked = Hotkey.generate(), Hotkey.generate()
    policy = Policy(open=False, allow=frozenset([listed.address]), least_stake=5)
    admission = Admission(policy, lambda caller: 9 * (caller == staked.address))
    async with vendors(Honest(), admission=admission) as [server]:
        assert len(await Dendrite(listed).next_phrases(server.endpoint, "The", 2)) == 2
        with pytest.raises(QueryError, match="denied: this server answers only the callers that it lists"):
            await Dendrite(staked).next_phrases(server.endpoint, "The")
