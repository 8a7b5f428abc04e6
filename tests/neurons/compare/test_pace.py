"""A challenge is as wide as the run needs, and as every server can take."""

from types import SimpleNamespace

import pytest

from neurons.compare import pace
from neurons.compare.entrants import RemoteEntrant
from neurons.compare.verification import check_result
from neurons.config.common import Compute, Wallet
from neurons.model.loading import load_model
from neurons.node.wallet import open_hotkey
from neurons.views.comparison import wording
from protocol.errors import FailureKind, InputError, QueryError
from protocol.rpc.account import Account
from protocol.rpc.admission import Admission, Policy
from tests.distance import delayed
from tests.generation import until
from tests.network import model_service
from tests.peers import Honest
from tests.tiny import tiny_gpt2
from tests.vendors import contest, vendors, write_text

SHORT = {"context_bytes": 16, "span_bytes": 64}


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt", size=120_000)


@pytest.fixture(autouse=True)
def near(monkeypatch):
    """On a busy machine, loopback may seem far."""
    monkeypatch.setattr(pace, "FAR_SECONDS", 9)


def widths(result):
    return [len(challenge.rows) for challenge in result.challenges]


@pytest.mark.slow
async def test_a_clear_run_takes_one_challenge_of_the_fewest_rows(text):
    async with vendors(Honest(1), Honest(0.5)) as servers:
        result = await contest(servers, text, stream=SHORT)
    assert (result.stopped, widths(result)) == ("decided", [128])


@pytest.mark.parametrize("limit", [11_000, 33_000, 52_000])
@pytest.mark.slow
async def test_a_run_ends_at_its_limit_with_no_tail_of_tiny_challenges(text, limit):
    async with vendors(Honest()) as servers:
        result = await contest(servers, text, stream=SHORT, max_bytes=limit)
    assert result.stopped == "limit" and limit - 250 < result.entrants[0].shown <= limit
    assert min(widths(result)) >= 16 and len(widths(result)) <= 4


@pytest.mark.slow
async def test_a_distant_server_works_on_two_challenges_at_once(text, monkeypatch):
    monkeypatch.setattr(pace, "FAR_SECONDS", 0.01)

    class Counting(Honest):
        most = 0

        def stream(self, contexts, stake):
            predictor = super().stream(contexts, stake)
            self.most, start = max(self.most, self.open_streams), predictor.start

            async def in_company():
                await until(lambda: self.most > 1)
                return await start()

            predictor.start = in_company
            return predictor

    async with vendors(Counting(1), Honest(0.5)) as [server, near], delayed(server.endpoint, 0.005) as far:
        result = await contest([far.address, near], text, stream=SHORT)
    assert (result.stopped, widths(result), server.service.most) == ("decided", [64, 64], 2)
    check_result(result)


async def test_a_distant_server_is_scored_on_the_last_of_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "FAR_SECONDS", 0)
    async with vendors(Honest(1), Honest(0.5)) as servers:
        result = await contest(servers, write_text(tmp_path / "text.txt", size=8_000), stream=SHORT)
    scored = sum(row.context_bytes + row.span_bytes for each in result.challenges for row in each.rows)
    assert (result.stopped, len(widths(result)), result.entrants[0].shown) == ("decided", 2, scored)


async def test_a_quota_that_refuses_the_last_of_the_text_is_named_as_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "FAR_SECONDS", 0)
    score = RemoteEntrant.score

    async def refuse_the_second(own, terms, number, *rest):
        if number == 2:
            raise QueryError(FailureKind.OVER_QUOTA, "another run took the rest")
        return await score(own, terms, number, *rest)

    monkeypatch.setattr(RemoteEntrant, "score", refuse_the_second)
    async with vendors(Honest(1), Honest(0.5)) as servers:
        result = await contest(servers, write_text(tmp_path / "text.txt", size=8_000), stream=SHORT)
    assert (result.stopped, result.limit, len(widths(result))) == ("limit", "quota", 1)


@pytest.mark.slow
async def test_a_server_with_a_small_cache_gets_narrow_challenges_and_the_same_bits(text, tmp_path):
    name = str(tiny_gpt2(tmp_path / "model"))
    model = load_model(name, Compute())
    with model_service(model) as service:
        service.scheduler.limit = model.cache_bytes(1, 2_000)
        async with vendors(service) as [server]:
            result = await contest([server, name], text, stream=SHORT, max_bytes=8_000)
    assert [each.status for each in result.entrants] == ["ok", "ok"] and result.rows > 90
    assert max(widths(result)) <= 2_000 / 64 and result.pairs[0].gap == pytest.approx(0, abs=1e-3)


@pytest.mark.slow
async def test_a_server_that_proves_slow_gets_narrower_challenges(text, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    class Slowed(Honest):
        def stream(self, contexts, stake):
            predictor = super().stream(contexts, stake)
            start = predictor.start

            async def slowly():
                clock.now += len(predictor.histories)  # a second a token
                return await start()

            predictor.start = slowly
            return predictor

    monkeypatch.setattr("neurons.compare.entrants.time", clock)
    async with vendors(Slowed()) as servers:
        result = await contest(servers, text, stream=SHORT, max_bytes=18_000)
    first, *later = widths(result)
    assert result.entrants[0].status == "ok" and first == 128 and 12 <= min(later) <= max(later) < 64


@pytest.mark.slow
async def test_a_quota_ends_a_run_as_a_limit_does_and_fails_nobody(text):
    listed = frozenset([open_hotkey(Wallet()).address])
    options = {"admission": Admission(Policy(allow=listed)), "account": Account(listed=listed, quota=9_000)}
    async with vendors(Honest(), **options) as [server], vendors(Honest()) as [other]:
        result = await contest([server, other], text, stream=SHORT)
        options["account"].add(*listed, size=2_000)
        with pytest.raises(InputError, match=r"your quota at .*--neuron\.quota_bytes"):
            await contest([server], text, stream=SHORT)
    assert (result.stopped, result.limit, [each.status for each in result.entrants]) == (
        "limit",
        "quota",
        ["ok"] * 2,
    )
    assert 6_000 < result.entrants[0].shown < 9_000 and "a server's quota" in wording.extent(result)
    check_result(result)
