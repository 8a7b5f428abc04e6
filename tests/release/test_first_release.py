"""What the first release stored opens whole. `format-1` holds files that its own commands wrote."""

import contextlib
import json
import shutil
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from neurons.cli import main
from neurons.config.dataset import Dataset, ValidatorDataset
from neurons.config.network import NetworkSettings, RegistrySettings
from neurons.corpus.corpus import open_corpus
from neurons.node.membership import join
from neurons.report import summary
from neurons.report.folder import read_report
from neurons.report.history import History
from neurons.sampling.filling import RowRequest
from neurons.sampling.sampler import Sampler
from neurons.validator import scoreboard
from protocol import Hotkey
from protocol.formats import Format, NewerFormat
from protocol.network.charter import Charter
from protocol.registry import contacts
from protocol.registry.sqlite import SqliteRegistry
from tests.release.make_files import TRAIN

FILES = Path(__file__).with_name("format-1")


@pytest.fixture(autouse=True)
def stored(home, tmp_path, monkeypatch):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(home):
    [folder] = (home / "validators").iterdir()
    return folder


def raw(path):
    return json.loads(Path(path).read_bytes())


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


def holds(new, old):
    """Whether every value in `old` stands at the same place in `new`."""
    if isinstance(old, dict):
        return all(key == "format" or (key in new and holds(new[key], old[key])) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_keys_keep_their_addresses(home):
    paths = list(home.glob("wallets/default/hotkeys/*"))
    assert len(paths) == 4
    assert [Hotkey.load(path).address for path in paths] == [raw(path)["ss58Address"] for path in paths]


def test_the_charter_verifies_and_its_founder_can_still_change_it(home, folder):
    assert holds(Charter.load(Path("charter.json")).model_dump(), raw("charter.json"))
    assert main(["logitnet", "network", "stake", folder.name, "7", "--network.charter=charter.json"]) == 0
    assert Charter.load(Path("charter.json")).stakes == {folder.name: 7}


def test_a_registration_keeps_its_date(home, folder):
    [path] = home.glob(f"registry/*/{folder.name}.json")
    before = raw(path)
    with join(RegistrySettings(), NetworkSettings(charter="charter.json")) as membership:
        membership.announce_validator(Hotkey.load(home / "wallets/default/hotkeys/default"))
        [neuron] = membership.metagraph().neurons
    assert neuron.age == pytest.approx(max(0, time.time() - before["time"]), abs=60)
    assert raw(path) == before


def test_the_registry_gives_its_records_uids_and_published_summary(home, folder, monkeypatch):
    report, [path] = raw(folder / "report.json"), home.glob("registry/*/mirror.sqlite")
    monkeypatch.setattr(time, "time", lambda: report["time"])
    with SqliteRegistry(path, path.parent.name, needs_work=True) as registry:
        snapshot = registry.snapshot()
    assert snapshot.charter.stakes == raw("charter.json")["stakes"]
    assert holds(snapshot.uids, {peer["hotkey"]: peer["uid"] for peer in report["peers"]})
    assert sorted(record.model for record in snapshot.records if record.kind == "server") == [
        "model",
        "rival",
    ]
    [weights] = [record for record in snapshot.records if record.kind == "weights"]
    assert weights.weights == {peer["hotkey"]: peer["weight"] for peer in report["peers"]}
    losses = [peer.loss for peer in summary.decode(weights.summary).peers]
    assert losses == pytest.approx([peer["bpb"] for peer in report["peers"]], rel=1e-3)


def test_contacts_are_recalled(home):
    [path] = home.glob("registry/*/peers.json")
    assert contacts.recall(str(path)) == raw(path)["peers"] != []


def test_the_scoreboard_gives_the_figures_that_the_release_reported(folder):
    board, report = scoreboard.load(folder), raw(folder / "report.json")
    assert (board.step, board.stream.champion) == (8, report["champion"])
    for peer in report["peers"]:
        assert board.stream.bpb(peer["hotkey"]) == peer["bpb"]
        assert board.next.peers[peer["hotkey"]].loss("nvLoss") == peer["nvLoss"]
    weights = {peer["hotkey"]: peer["weight"] for peer in report["peers"]}
    # The release averaged N(L) over steps; today's value is N(L) at the running loss.
    assert board.stream.weights(weights, 0.5) == pytest.approx(weights, abs=0.01)
    before = raw(folder / "scoreboard.json")
    scoreboard.save(board, folder)
    assert scoreboard.load(folder) == board
    after, stream = raw(folder / "scoreboard.json"), before.pop("stream")
    assert holds(after, before)
    for hotkey, old in stream["peers"].items():
        new = after["stream"]["peers"][hotkey]
        assert new["record"]["total"] == old.pop("value")["mass"]  # it never failed
        assert holds(new | new["levels"][""], old)


def test_a_field_added_to_the_scoreboard_through_a_migration_keeps_the_scores(folder, monkeypatch):
    @dataclass(kw_only=True)
    class Later(scoreboard.Scoreboard):
        season: str = ""

    migrations = [*scoreboard.FORMAT.migrations, lambda saved: saved.update(season="first")]
    with monkeypatch.context() as later:
        later.setattr(scoreboard, "FORMAT", Format(migrations))
        later.setattr(scoreboard, "Scoreboard", Later)
        later.setattr(scoreboard, "_ADAPTER", TypeAdapter(Later))
        board = scoreboard.load(folder)
        scoreboard.save(board, folder)
    assert (board.season, board.step) == ("first", 8)
    for peer in raw(folder / "report.json")["peers"]:
        assert board.stream.bpb(peer["hotkey"]) == peer["bpb"]
    with pytest.raises(NewerFormat, match=f"format {len(migrations) + 1}"):
        scoreboard.load(folder)
    assert not list(folder.glob("*.damaged*"))


def test_a_database_is_migrated_whole_or_not_at_all(folder):
    def add_column(database):
        database.execute("ALTER TABLE steps ADD COLUMN season TEXT")

    with contextlib.closing(sqlite3.connect(folder / "history.sqlite")) as database:
        with pytest.raises(sqlite3.OperationalError, match="duplicate column"):
            Format([add_column, add_column]).prepare(database, "", "history")
        Format([add_column]).prepare(database, "", "history")
    assert query(folder / "history.sqlite", "SELECT * FROM steps") == [(step, None) for step in range(1, 9)]
    assert query(folder / "history.sqlite", "PRAGMA user_version") == [(2,)]


def test_the_report_is_read_and_shown(folder, capsys):
    assert holds(read_report(folder).as_json(), raw(folder / "report.json"))
    assert (
        main(["logitnet", "table", "--html=page.html", "--csv=sheet.csv"]) == main(["logitnet", "table"]) == 0
    )
    table = capsys.readouterr().out
    for peer in raw(folder / "report.json")["peers"]:
        assert all(f"{peer['bpb']:.3f}" in text for text in (table, Path("page.html").read_text()))
        assert str(peer["bpb"]) in Path("sheet.csv").read_text()


def test_the_history_gives_every_point(folder):
    points = query(folder / "history.sqlite", "SELECT step, hotkey, bpb, weight FROM points")
    curves = History(folder).curves([hotkey for _, hotkey, *_ in points])
    assert len(points) == 16
    for step, hotkey, *figures in points:
        assert [curves.peers[hotkey][name][curves.steps.index(step)] for name in ("bpb", "weight")] == figures


def unsent(text, **options):
    """The bytes that a sender of this home can still have of it."""
    seed = None if "folder" in options else 1  # a stored place goes on with its own
    with Sampler(ValidatorDataset(path=[text], seed=seed), reuse=False, **options) as sampler:
        return sum(row.size for row in sampler.domains[""].pool(RowRequest(0, 0, 10_000, 48, 48)))


def test_text_that_the_release_sent_is_not_sent_again(folder):
    [(sent,)] = query(folder / "supply.sqlite", "SELECT sum(last - first) FROM sent")
    place = query(folder / "supply.sqlite", "SELECT * FROM state")
    assert unsent("text.txt", spends=False) - unsent("text.txt") >= 0.97 * sent > 3_000
    assert query(folder / "place.sqlite", "SELECT * FROM state") == place
    assert unsent("text.txt", spends=False) - unsent("text.txt", folder=folder) >= sent


def test_a_prepared_corpus_gives_its_text():
    documents = [document.text for document in open_corpus(Dataset(path=["prepared"]))]
    assert documents == [text.rstrip() for text in Path("text.txt").read_text().split("\n\n") if text]


def test_training_resumes_from_the_checkpoint_and_keeps_its_log():
    before = Path("run/loss.jsonl").read_text().splitlines()
    assert main(["logitnet", "train", *TRAIN, "--train.steps=5"]) == 0
    after = Path("run/loss.jsonl").read_text().splitlines()
    assert after[:4] == before[:4]
    assert [entry["step"] for entry in map(json.loads, after) if entry["event"] == "step"] == [1, 2, 3, 4, 5]
