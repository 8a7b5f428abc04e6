"""What the second release stored opens whole. `format-2` holds files that its own commands wrote."""

import contextlib
import json
import shutil
import sqlite3
import zlib
from pathlib import Path

import pytest

from neurons.cli import main
from neurons.compare import Unsound, verify
from neurons.compare.verification import find_rows
from neurons.config.dataset import ValidatorDataset
from neurons.model.transformers.tuning import read_tuning
from neurons.report import summary
from neurons.report.folder import read_report
from neurons.sampling.filling import RowRequest
from neurons.sampling.sampler import Sampler
from neurons.validator import scoreboard
from neurons.views.duels import duel_sentences
from protocol.errors import InputError
from tests.release.test_first_release import holds, query, raw, unsent

FILES = Path(__file__).with_name("format-2")


@pytest.fixture(autouse=True)
def stored(home, tmp_path, monkeypatch):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_the_scoreboard_keeps_every_figure_and_its_duel(home):
    [folder] = (home / "validators").iterdir()
    board, before, report = (
        scoreboard.load(folder),
        raw(folder / "scoreboard.json"),
        raw(folder / "report.json"),
    )
    assert holds(read_report(folder).as_json(), report)
    for peer in report["peers"]:
        assert board.stream.figures(peer["hotkey"], [""]) == (peer["bpb"], peer["bpb_ci"])
    [duel] = report["duels"]
    gap = board.stream.title.duel.gap
    assert (gap.value, gap.width, gap.rows) == pytest.approx((duel["gap"], duel["gap_ci"], duel["rows"]))
    scoreboard.save(board, folder)
    assert holds(raw(folder / "scoreboard.json"), before)


def test_its_published_summary_and_its_report_explain_the_duel(home):
    [folder] = (home / "validators").iterdir()
    report, stored = read_report(folder), raw("summary.json")
    published = summary.decode(zlib.compress(Path("summary.json").read_bytes()))
    assert holds(published.model_dump()["duels"], stored["duels"])
    for name, column in stored["peers"].items():
        assert [getattr(peer, name) for peer in published.peers] == column
    [duel] = duel_sentences(published, {})
    assert f"in {report.duels[0].rows} rows" in duel and duel_sentences(summary.summarise(report), {})


def test_a_tuning_keeps_what_was_measured(home):
    [path] = (home / "tuning").iterdir()
    tuning, saved = read_tuning(path), raw(path)
    assert [getattr(tuning, key) for key in ("kernels", "trim", "loss", "cache")] == [
        saved[key] for key in ("kernels", "trim", "loss", "cache")
    ]


@pytest.mark.parametrize(
    ("name", "signed"),
    [
        ("result.json", {"model": True, "rival": False}),
        ("unsigned-result.json", {"good": True, "old": False, "uniform.py:Uniform": False}),
    ],
)
def test_a_result_is_sound_and_is_saved_as_it_was(name, signed, capsys):
    result = verify(name)
    assert {each.name: each.signed for each in result.entrants} == signed
    result.save("again.json")
    assert raw("again.json") == raw(name)
    assert main(["logitnet", "verify", name]) == 0
    assert f"{raw(name)['entrants'][0]['bpb']:.4f}" in capsys.readouterr().out


def test_a_result_still_finds_its_rows_and_still_refuses_an_edit():
    verify("result.json", "other.txt")
    with pytest.raises(Unsound, match="rows are not in"):
        verify("result.json", "text.txt")
    fields = raw("result.json")
    fields["challenges"][0]["scores"]["model"]["microbits"][0] += 1
    Path("result.json").write_text(json.dumps(fields))
    with pytest.raises(Unsound, match="not what model signed"):
        verify("result.json")


def test_an_unsigned_server_of_a_stored_result_is_still_named_as_such(capsys):
    assert verify("unsigned-result.json").entrants[2].bpb == pytest.approx(8)
    main(["logitnet", "verify", "unsigned-result.json"])
    assert "Unsigned, and so on the referee's word alone: old." in capsys.readouterr().out


def test_the_records_of_a_validator_and_of_compare_are_merged_and_no_row_comes_again(home):
    earlier = [query(path, "SELECT * FROM sent") for path in home.rglob("supply.sqlite")]
    spans = find_rows(
        [row for each in verify("result.json").challenges for row in each.rows],
        Path("other.txt").read_text().split("\n\n"),
    )
    with Sampler(ValidatorDataset(path=["other.txt"], split="file"), reuse=False) as sampler:
        rows = sampler.domains[""].pool(RowRequest(0, 0, 10_000, 200, 200))
    assert (len(earlier), len(spans), list(home.rglob("supply.sqlite"))) == (2, 64, [])
    assert set(query(home / "sent.sqlite", "SELECT * FROM sent")) == {*earlier[0], *earlier[1]}
    assert len(rows) > 20
    assert not any(span.decode() in row.context + row.span for row in rows for _, span in spans.values())


def test_text_that_a_validator_had_gone_round_and_forgotten_stays_spent(home):
    [path] = home.glob("validators/*/supply.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM sent")
        database.execute("""UPDATE state SET json = replace(json, '"epoch":1', '"epoch":2')""")
    assert unsent("text.txt") == 0 < unsent("text.txt", spends=False)


def test_a_damaged_record_of_the_release_stops_the_sender(home):
    (home / "comparisons/supply.sqlite").write_text("garbage" * 999)
    with pytest.raises(InputError, match=r"comparisons/supply\.sqlite, is damaged"):
        unsent("text.txt")
