"""A result that has been changed is refused, even where the referee has signed it anew."""

import asyncio
import json

import pytest

from neurons.cli import main
from neurons.compare import Result, Unsound, verify
from neurons.compare.result import signed_text
from neurons.compare.tally import Tally
from neurons.compare.verification import check_result
from neurons.config.common import Wallet
from neurons.node.wallet import open_hotkey
from protocol.errors import InputError
from tests.peers import Honest
from tests.support import ROOT
from tests.vendors import contest, vendors, write_text


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with a result, and its referee's hotkey. The second run is another comparison."""
    folder = tmp_path_factory.mktemp("result")
    text = {"one": write_text(folder / "one.txt"), "two": write_text(folder / "two.txt", 70_000)}

    async def run():
        async with vendors(Honest(1, "good"), Honest(0.5, "poor")) as servers:
            (await contest(servers, text)).save(folder / "result.json")
            (await contest(servers, text, max_bytes=5_000)).save(folder / "other.json")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITNET_HOME", str(folder))
        asyncio.run(run())
        return folder, open_hotkey(Wallet())


def edited(made, tmp_path, edit):
    fields = json.loads((made[0] / "result.json").read_text())
    edit(fields)
    (tmp_path / "edited.json").write_text(json.dumps(fields, sort_keys=True))
    return tmp_path / "edited.json"


def setting(*path, to):
    def edit(fields):
        for key in path[:-1]:
            fields = fields[key]
        fields[path[-1]] = to

    return edit


def swap_scores(fields):
    scores = fields["challenges"][0]["scores"]
    scores["good"], scores["poor"] = scores["poor"], scores["good"]


def sign(result, hotkey):
    return result.model_copy(update={"signature": hotkey.sign(signed_text(result)).hex()})


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (setting("entrants", 0, "bpb", to=1.0), r"entrants\[0\].bpb is 1.0"),
        (setting("pairs", 0, "gap_ci", to=0.001), r"pairs\[0\].gap_ci"),
        (setting("pairs", 0, "verdict", to="worse"), "verdict is 'worse', but its record gives 'better'"),
        (setting("pairs", 0, "domains", "two", "verdict", to="level"), "domains.two.verdict"),
        (setting("pairs", to=[]), "number of pairs"),
        (setting("margin", to=0.1), "margin is 0.1"),
        (setting("terms", "margin", to=0.1), "terms have been changed"),
        (setting("terms", "domains", to=["one", "law"]), "terms have been changed"),
        (setting("entrants", 0, "domains", to={}), "domains is"),
        (setting("challenges", 0, "rows", 0, "domain", to="two"), "challenge 1 is not what good signed"),
        (setting("entrants", 0, "model", to="ours"), "model is 'ours'"),
        (setting("entrants", 0, "name", to="ours"), "entrants are not those"),
        (setting("terms", "entrants", 0, "model", to="ours"), "terms have been changed"),
        (setting("entrants", 0, "shown", to=1), "bytes shown"),
        (
            setting("challenges", 1, "scores", "poor", "microbits", 3, to=1),
            "challenge 2 is not what poor signed",
        ),
        (setting("challenges", 1, "scores", "poor", "microbits", to=[]), "do not match"),
        (setting("challenges", 1, "scores", "poor", "signature", to=None), "not what poor signed"),
        (setting("challenges", 0, "rows", 0, "stratum", to=1), "challenge 1 is not what good signed"),
        (setting("challenges", 0, "rows", 0, "stratum", to=4), "a stratum that its terms do not name"),
        (setting("challenges", 0, "rows", 0, "weight", to=2), "challenge 1 is not what good signed"),
        (setting("challenges", 0, "rows", 0, "ends_turn", to=True), "challenge 1 is not what good signed"),
        (setting("terms", "pools", "one", "shares", 0, to=0.5), "terms have been changed"),
        (setting("entrants", 0, "standout_rows", to=9), "standout_rows is 9"),
        (setting("gate", to=[{"name": "poor", "model": "poor", "verdict": "pass"}]), "number of gate"),
        (swap_scores, "not what good signed"),
        (lambda fields: fields["challenges"].pop(1), "challenge 2 is missing"),
        (lambda fields: fields["challenges"].pop(), "its record gives"),
        (lambda fields: fields["challenges"][1]["scores"].pop("poor"), "a challenge of poor is missing"),
        (lambda fields: fields["challenges"].append(fields["challenges"][0]), "challenge 1 was run twice"),
        (
            lambda fields: fields["challenges"].append(
                fields["challenges"][0] | {"number": len(fields["challenges"]) + 1}
            ),
            "row that was run twice",
        ),
    ],
)
def test_an_edit_is_named_whoever_signs_it(made, tmp_path, edit, reason):
    result = Result.load(edited(made, tmp_path, edit))
    for version in (result, sign(result, made[1])):
        with pytest.raises(Unsound, match=reason):
            check_result(version)


def test_a_referee_cannot_count_other_challenges_than_were_signed(made):
    result, other = (Result.load(made[0] / name) for name in ("result.json", "other.json"))

    def recounted(challenges):
        numbered = [each.model_copy(update={"number": number}) for number, each in enumerate(challenges, 1)]
        tally = Tally(result.terms, numbered)
        return sign(tally.result("decided", {each.name: each for each in result.entrants}), made[1])

    check_result(recounted(result.challenges))
    for challenges, reason in [
        (result.challenges[1:], "challenge 1 is not what good signed"),
        ([other.challenges[0], *result.challenges[1:3]], "challenge 1 is not what good signed"),
        (result.challenges[:1], "it had not"),
    ]:
        with pytest.raises(Unsound, match=reason):
            check_result(recounted(challenges))


def test_a_referee_cannot_pass_one_server_off_as_another(made):
    result = Result.load(made[0] / "result.json")
    good, poor = result.terms.entrants
    swapped = [good.model_copy(update={"name": "poor"}), poor.model_copy(update={"name": "good"})]
    tally = Tally(result.terms.model_copy(update={"entrants": swapped}), [])
    with pytest.raises(Unsound, match="by another name"):
        check_result(sign(tally.result("limit", {each.name: each for each in result.entrants}), made[1]))


def test_only_the_signature_guards_what_the_referee_alone_saw(made, tmp_path):
    assert verify(edited(made, tmp_path, lambda fields: None)).stopped == "decided"
    with pytest.raises(Unsound, match="not what the referee signed"):
        verify(edited(made, tmp_path, setting("stopped", to="limit")))


def test_rows_must_stand_in_the_text_and_in_their_own_domain(made, tmp_path):
    folder = made[0]
    result, one, two = (folder / name for name in ("result.json", "one.txt", "two.txt"))
    verify(result, [one, two])
    verify(result, {"one": one, "two": two})
    (tmp_path / "changed.txt").write_text(two.read_text().replace(" the ", " teh "))
    for text in (one, [one, tmp_path / "changed.txt"], {"one": two, "two": one}):
        with pytest.raises(Unsound, match="rows are not in"):
            verify(result, text)
    with pytest.raises(InputError, match="domains are one, two"):
        verify(result, {"law": one})


def test_the_command_tells_sound_from_unsound_from_unreadable(made, tmp_path, capsys):
    def outcome(path):
        code = main(["logitnet", "verify", str(path)])
        return code, "".join(capsys.readouterr())

    code, said = outcome(made[0] / "result.json")
    assert (code, said[:6], made[1].address in said, "good is best on this text." in said) == (
        0,
        "Sound:",
        True,
        True,
    )
    (tmp_path / "cut.json").write_bytes((made[0] / "result.json").read_bytes()[:5_000])
    (tmp_path / "lists.json").write_text('{"format": 2, "stopped": [' + "[]," * 12_000_000 + "[]]}")
    for path, expected, words in [
        (lambda: edited(made, tmp_path, setting("bytes", to=1)), 1, "Not sound: bytes is 1"),
        (lambda: edited(made, tmp_path, setting("format", to=3)), 2, "Upgrade"),
        (lambda: edited(made, tmp_path, setting("terms", to=[])), 2, "is damaged"),
        (lambda: tmp_path / "cut.json", 2, "is damaged"),
        (lambda: next(ROOT.glob("tests/release/format-2/**/report.json")), 2, "not a comparison's result"),
        (lambda: tmp_path / "lists.json", 2, "not a comparison's result"),
        (lambda: tmp_path / "none.json", 2, "cannot read"),
    ]:
        code, said = outcome(path())
        assert (code, said.count("\n"), words in said) == (expected, 1, True), said


async def test_the_first_format_lets_no_referee_weigh_rows_after_they_were_signed(tmp_path, monkeypatch):
    """A server sees only the hash of the terms, so it cannot refuse that format."""
    monkeypatch.setattr("neurons.compare.contest.METHOD", 1)
    async with vendors(Honest(1, "good"), Honest(0.5, "poor")) as servers:
        result = await contest(servers, write_text(tmp_path / "text.txt"), max_bytes=2_000)
    check_result(result)
    [challenge] = result.challenges
    rows = [challenge.rows[0].model_copy(update={"weight": 1_000}), *challenge.rows[1:]]
    tally = Tally(result.terms, [challenge.model_copy(update={"rows": rows})])
    forged = tally.result("limit", {each.name: each for each in result.entrants})
    with pytest.raises(Unsound, match="challenge 1 is not what good signed"):
        check_result(sign(forged, open_hotkey(Wallet())))
