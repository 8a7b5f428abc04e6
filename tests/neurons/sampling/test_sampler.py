import contextlib
import errno
import random
import re
import shutil
import sqlite3
import unicodedata
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from loguru import logger

from neurons.config.dataset import Dataset, ValidatorDataset
from neurons.corpus import cache, watcher
from neurons.corpus.prepare import prepare
from neurons.sampling.filling import RowRequest
from neurons.sampling.state import Record
from neurons.sampling.supply import Finished, OutOfText, TextSupply
from protocol.errors import InputError
from protocol.vocab.standard import standard_vocabulary
from tests.neurons.corpus.samples import numbered, write_text
from tests.support import shared

BOTH = RowRequest(token_rows=2, row_tokens=72, span_rows=6, context_bytes=160, span_bytes=160)
SPANS = replace(BOTH, token_rows=0)
WORD = re.compile(r"[a-z]\d+w\d+x*\.")


@pytest.fixture
def folder(tmp_path):
    return write_text(tmp_path / "corpus/a.txt", numbered("a", 12, 300)).parent


@pytest.fixture
def start(tmp_path, home, monkeypatch):
    """Each `state` is a folder with a place and a record of its own."""
    with contextlib.ExitStack() as stack:

        def start(*paths, state="state", reuse=False, seed=1, **settings):
            settings = ValidatorDataset(path=list(paths), seed=seed, **settings)
            monkeypatch.setenv("LOGITNET_HOME", str(tmp_path / state))
            record = Record()
            monkeypatch.setenv("LOGITNET_HOME", str(home))
            return stack.enter_context(
                contextlib.closing(TextSupply(settings, tmp_path / state, record, reuse=reuse))
            )

        yield start


@pytest.fixture
def warnings():
    lines = []
    handler = logger.add(lines.append, level="WARNING", format="{message}")
    yield lines
    logger.remove(handler)


def plain(batch):
    return batch.tokens.tolist(), batch.rows


def sent(*batches):
    rows = [row.context + row.span for batch in batches for row in batch.rows]
    decode = standard_vocabulary().decode
    return rows + [decode(ids).decode(errors="ignore") for batch in batches for ids in batch.tokens]


def words(*batches):
    return Counter(word for text in sent(*batches) for word in WORD.findall(text))


def drain(supply, order=BOTH):
    batches = []
    with pytest.raises(OutOfText):
        while len(batches) < 1_000:
            batches.append(supply.draw(order))
    return batches


def test_an_epoch_sends_most_of_the_text_and_none_of_it_twice(start, folder):
    counts = words(*drain(start(folder)))
    assert max(counts.values()) == 1
    assert len(counts) > 0.8 * 12 * 300


@pytest.mark.slow
def test_prose_lasts_forty_steps_of_five_peers_in_rows_from_all_over_it(start):
    path = shared("data/prose.txt")
    text, batches = path.read_text(), drain(start(path), replace(SPANS, span_rows=80))
    assert len(batches) >= 40
    places = np.array([text.index(row) for row in sent(*batches[:5])]) / len(text)
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.15
    assert np.histogram(places, bins=5, range=(0, 1))[0].min() > 55
    rows = [row for batch in batches for row in batch.rows if len(row.context) > 140]
    contexts, spans = np.array([(len(row.context), len(row.span)) for row in rows]).T
    low, middle, high = np.percentile(spans, [2, 50, 98]) / 160
    assert 0.72 < low < 0.85 and 0.97 < middle < 1.03 and 1.15 < high < 1.28
    assert abs(np.corrcoef(contexts, spans)[0, 1]) < 0.25  # only the cut between them is shared


def test_rows_of_every_script_are_nfc_and_cut_by_the_rule(start):
    path = shared("data/multilingual.txt")
    documents = unicodedata.normalize("NFC", path.read_text()).split("\n\n")
    batches = drain(start(path), RowRequest(0, 0, 40, 64, 256))
    kinds = Counter()
    for row in (row for batch in batches for row in batch.rows):
        assert row.context and row.span and len(row.span.encode()) <= 1.25 * 256 + 32
        assert any(row.context + row.span in document for document in documents)
        before, after = row.context[-1], row.span[0]
        if after.isspace() and not before.isspace():
            kinds["space"] += 1
        elif before.isalpha() and after in "、。，；：（）「」":
            kinds["punctuation"] += 1
        else:
            assert not re.search(r"\S\s", row.context[-8:] + row.span[:8])
            assert not unicodedata.category(after).startswith("M")
            kinds["characters"] += 1
    assert kinds["space"] > kinds["characters"] > 0 and kinds["punctuation"] > 0


def test_token_rows_are_full_of_standard_tokens_that_end_in_unbroken_text(start):
    path = shared("data/prose.txt")
    batch = start(path).draw(RowRequest(64, 72, 0, 0, 0))
    assert batch.tokens.shape == (64, 72) and batch.rows == []
    text, standard = path.read_bytes(), standard_vocabulary()
    assert all(standard.decode(ids[-40:]) in text for ids in batch.tokens)


def test_documents_of_a_sentence_give_rows_and_short_ones_never_do(start, tmp_path):
    sentences = [f"Sentence {number} is brief." for number in range(200)]
    supply = start(write_text(tmp_path / "a.txt", [*sentences, "zero", "zero"]))
    batch = supply.draw(replace(BOTH, span_rows=100))
    assert len({row.context + row.span for row in batch.rows} & set(sentences)) == 100
    assert all(row.context and row.span for row in batch.rows)
    assert not any("zero" in text for text in sent(batch))
    assert (supply.stats().documents, supply.stats().short_documents) == (202, 2)


def test_a_run_that_restarts_at_every_step_sees_the_same_rows(start, tmp_path):
    folder = write_text(tmp_path / "corpus/a.txt", numbered("a", 4, 300)).parent
    steady = start(folder, state="steady", reuse=True)
    for step in range(20):
        if step == 3:
            write_text(folder / "b.txt", numbered("b", 2, 200))
        order = replace(BOTH, span_rows=step % 7, span_bytes=160 if step < 9 else 90)
        assert plain(start(folder, reuse=True).draw(order)) == plain(steady.draw(order))
    assert steady.stats().epoch > 1


def test_a_secret_seed_differs_between_validators_and_survives_a_restart(start, folder, tmp_path):
    supply = start(folder, seed=None)
    assert supply.draw(BOTH).rows != start(folder, seed=None, state="other").draw(BOTH).rows
    assert [path.stat().st_mode & 0o077 for path in tmp_path.glob("state/*.sqlite")] == [0, 0]
    shutil.copytree(tmp_path / "state", tmp_path / "copy")
    assert plain(start(folder, seed=None, state="copy").draw(BOTH)) == plain(supply.draw(BOTH))


@pytest.mark.parametrize("encoding", ["uint16", "uint32", "int32", "int64"])
def test_text_files_and_their_mds_give_the_same_rows(start, folder, tmp_path, encoding):
    write_text(folder / "b.txt", ["naïve 地球 🙂 <|endoftext|> " * 30, "the", "Two words"])
    prepare(Dataset(path=[folder]), tmp_path / "mds", encoding)
    text, mds = (start(path, state=f"{path.name}-state") for path in (folder, tmp_path / "mds"))
    assert list(map(plain, drain(text))) == list(map(plain, drain(mds)))


OLD, NEW = numbered("a", 12, 300), numbered("n", 4, 300)
CHANGES = {
    "added": lambda folder: write_text(folder / "new/b.txt", NEW),
    "appended": lambda folder: write_text(folder / "a.txt", OLD + NEW),
    "last document extended": lambda folder: write_text(
        folder / "a.txt", [*OLD[:-1], " ".join(OLD[-1:] + NEW)]
    ),
    "every document shifted": lambda folder: write_text(
        folder / "a.txt", NEW + [f"Oh, {d}" for d in OLD[::-1]]
    ),
    "copied into another": lambda folder: write_text(folder / "b.txt", NEW + OLD),
    "renamed": lambda folder: (
        (folder / "a.txt").rename(folder / "z.txt"),
        write_text(folder / "b.txt", NEW),
    ),
}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_new_text_is_picked_up_and_sent_text_stays_sent(start, folder, change, restart):
    supply = start(folder)
    before = [supply.draw(BOTH) for _ in range(7)]
    CHANGES[change](folder)
    counts = words(*before, *drain(start(folder) if restart else supply))
    assert max(counts.values()) == 1
    assert sum(word[0] == "n" for word in counts) > 0.7 * 4 * 300
    assert sum(word[0] == "a" for word in counts) > 0.7 * 12 * 300


def test_an_edit_frees_only_the_piece_that_it_is_in(start, folder):
    supply, order = start(folder), RowRequest(0, 0, 1, 64, 1024)
    before = words(*drain(supply, order))
    write_text(folder / "a.txt", [document.replace("w150", "W150") for document in OLD])
    assert len(" ".join(before.keys() & words(*drain(supply, order)).keys())) <= 128 * len(OLD)
    assert len(before) > 0.9 * 12 * 300


def test_sent_text_stays_sent_when_it_is_cut_into_other_documents(start, folder):
    supply = start(folder)
    before = words(*drain(supply))
    write_text(folder / "a.txt", [" ".join(d.split()[at : at + 30]) for d in OLD for at in range(0, 300, 30)])
    assert len(before.keys() & words(*drain(supply)).keys()) < 0.15 * len(before)


def test_sentences_from_one_template_are_all_new_text(start, tmp_path):
    sentences = [f"The customer opened support ticket number {at} about a late parcel." for at in range(60)]
    assert len(sent(*drain(start(write_text(tmp_path / "a.txt", sentences)), SPANS))) == 60


def test_no_mix_of_row_sizes_seeds_and_restarts_repeats_text(start, folder):
    dice, batches = random.Random(0), []
    with pytest.raises(OutOfText):
        while True:
            sizes = [dice.randrange(3), dice.choice([9, 72]), dice.randrange(1, 9)]
            order = RowRequest(*sizes, dice.choice([16, 160]), dice.choice([16, 100, 600]))
            batches.append(start(folder, seed=dice.choice([1, 2, None])).draw(order))
    counts = words(*batches)
    assert max(counts.values()) == 1
    assert len(counts) > 0.5 * 12 * 300


def test_a_removed_file_is_no_longer_sent_and_may_come_back(start, folder):
    path = write_text(folder / "b.txt", NEW)
    supply = start(folder)
    first = [supply.draw(BOTH) for _ in range(4)]
    path.unlink()
    without = drain(supply)
    assert {word[0] for word in words(*without)} == {"a"}
    write_text(path, NEW)
    back = drain(supply)
    assert back and max(words(*first, *without, *back).values()) == 1


def test_text_that_is_in_the_corpus_twice_is_sent_once(start, tmp_path):
    assert max(words(*drain(start(write_text(tmp_path / "a.txt", OLD + OLD)))).values()) == 1


def test_an_added_file_is_mixed_in_by_its_size(start, folder):
    supply = start(folder)
    supply.draw(SPANS)
    write_text(folder / "b.txt", numbered("b", 12, 300))
    assert 35 < sum("b" in text for text in sent(supply.draw(replace(SPANS, span_rows=100)))) < 65


def test_a_half_written_file_is_one_warning_and_is_read_once_whole(start, folder, warnings):
    supply = start(folder)
    (folder / "b.jsonl").write_text('{"text": "half')
    drain(supply)
    assert len(warnings) == 1 and "b.jsonl, line 1" in warnings[0]
    (folder / "b.jsonl").write_text(f'{{"text": "{NEW[0]}"}}')
    assert any(word[0] == "n" for word in words(supply.draw(BOTH)))


def test_a_stray_file_that_keeps_changing_is_one_warning(start, folder, warnings):
    supply = start(folder)
    for step in range(3):
        (folder / "report.json").write_text(f'{{"step": {10**step}, "rule": "stream"}}')
        supply.draw(BOTH)
    assert len(warnings) == 1 and "report.json" in warnings[0]
    assert supply.stats().documents == 12


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still, so that a busy machine never makes the watch rest."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(watcher, "time", clock)
    return clock


def test_a_file_that_is_slow_to_index_rests_while_others_are_read(start, folder, clock, monkeypatch):
    supply, read = start(folder), cache.read_documents

    def slowly(*args):
        clock.now += 1
        return read(*args)

    monkeypatch.setattr(cache, "read_documents", slowly)
    counts = []
    for name, documents, pause in [
        ("a", OLD + NEW[:1], 0),
        ("a", OLD + NEW, 0),
        ("b", NEW[:1], 0),
        ("c", [], 60),
    ]:
        write_text(folder / f"{name}.txt", documents)
        clock.now += pause
        supply.draw(BOTH)
        counts.append(supply.stats().documents)
    assert counts == [13, 13, 14, 17]


def test_a_file_that_meets_a_full_disk_is_tried_again(start, folder, clock, monkeypatch, warnings):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    supply = start(folder)
    write_text(folder / "b.txt", NEW)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_part", full)
        assert supply.draw(BOTH).rows and supply.stats().documents == 12
    clock.now += 60
    assert supply.draw(BOTH).rows and supply.stats().documents == 16
    assert len(warnings) == 1 and "b.txt yet: No space left" in warnings[0]


def test_deleting_the_cache_under_a_validator_changes_nothing(start, folder, home, monkeypatch):
    monkeypatch.setattr(cache, "MAX_OPEN_PARTS", 0)
    supply, expected = start(folder), plain(start(folder, state="other").draw(BOTH))
    shutil.rmtree(home / "corpus-cache")
    assert plain(supply.draw(BOTH)) == expected


def test_text_that_has_gone_round_is_spent_for_a_run_that_may_not_reuse(start, folder):
    supply = start(folder, reuse=True)
    while supply.stats().epoch == 1:
        supply.draw(BOTH)
    write_text(folder / "b.txt", NEW)
    assert {word[0] for word in words(*drain(start(folder)))} == {"n"}


def test_the_count_of_epochs_starts_again_for_another_corpus_but_not_for_an_edit(start, folder, tmp_path):
    supply = start(folder, reuse=True)
    while supply.stats().epoch == 1:
        supply.draw(BOTH)
    write_text(folder / "a.txt", ["A new title", *OLD])
    assert start(folder, reuse=True).stats().epoch == 2
    assert start(write_text(tmp_path / "b.txt", NEW), reuse=True).stats().epoch == 1


def test_a_corpus_that_vanishes_means_waiting_even_with_reuse(start, folder):
    supply = start(folder, reuse=True)
    shutil.rmtree(folder)
    with pytest.raises(OutOfText):
        supply.draw(BOTH)
    write_text(folder / "b.txt", NEW)
    assert supply.draw(BOTH).rows


def test_an_order_that_cannot_be_filled_uses_nothing(start, folder):
    supply, untouched = start(folder), start(folder, state="other")
    size = sum(map(len, OLD))
    with pytest.raises(OutOfText, match="smaller than one step needs"):
        supply.draw(replace(BOTH, span_rows=500))
    assert supply.stats().bytes_left == size
    batch = supply.draw(BOTH)
    assert plain(batch) == plain(untouched.draw(BOTH))
    assert size - supply.stats().bytes_left == pytest.approx(sum(map(len, sent(batch))), rel=0.5)


def test_reuse_warns_reshuffles_and_stops_after_the_last_epoch(start, folder, warnings):
    supply, epochs = start(folder, reuse=True, max_epochs=2), {1: [], 2: []}
    with pytest.raises(Finished):
        while True:
            batch = supply.draw(BOTH)
            epochs[supply.stats().epoch].append(batch)
    assert [max(words(*batches).values()) for batches in epochs.values()] == [1, 1]
    assert epochs[1][0].rows != epochs[2][0].rows
    assert len(warnings) == 1 and "epoch 2 reuses" in warnings[0]
    with pytest.raises(Finished):
        start(folder, reuse=True, max_epochs=2).draw(BOTH)


@pytest.mark.parametrize("text", ["Hello there", "The same again. " * 500])
def test_a_corpus_smaller_than_a_step_works_with_a_warning(start, tmp_path, warnings, text):
    supply = start(write_text(tmp_path / "a.txt", [text]), reuse=True)
    for _ in range(3):
        batch = supply.draw(replace(BOTH, span_rows=16))
        assert batch.tokens.shape == (2, 72) and len(batch.rows) == 16
        assert all(row.context and row.span and row.context + row.span in text for row in batch.rows)
    assert len(warnings) == 1 and "smaller than one step" in warnings[0]


def test_text_that_cannot_be_cut_is_an_error_and_not_a_hang(start, tmp_path):
    with pytest.raises(InputError, match="long enough to cut"):
        start(write_text(tmp_path / "a.txt", ["🙂"]), reuse=True).draw(BOTH)


def test_the_built_in_text_comes_with_a_warning(start, warnings):
    supply = start()
    assert supply.draw(BOTH).rows and supply.stats().public
    assert len(warnings) == 1 and "memorise" in warnings[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5000],
        lambda data: b"garbage" * 999,
        lambda data: data.replace(b'"epoch"', b'"epoch!'),
    ],
    ids=["empty", "cut short", "garbage", "plan"],
)
def test_a_damaged_place_is_kept_aside_and_frees_no_text(start, folder, tmp_path, warnings, damage):
    first = start(folder).draw(BOTH)
    path = tmp_path / "state/place.sqlite"
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert max(words(first, *drain(start(folder))).values()) == 1
    (aside,) = path.parent.glob("*damaged*")
    assert aside.read_bytes() == damaged
    assert len(warnings) == 1 and aside.name in warnings[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5000],
        lambda data: b"garbage" * 999,
        lambda data: data[:4096] + b"\xff" * 4096 + data[8192:],
    ],
    ids=["empty", "cut short", "garbage", "a page"],
)
def test_a_damaged_record_stops_every_try_until_it_is_moved_aside(start, folder, tmp_path, damage):
    start(folder).draw(BOTH)
    path = tmp_path / "state/sent.sqlite"
    path.write_bytes(damaged := damage(path.read_bytes()))
    for _ in range(2):
        with pytest.raises(InputError, match=f"{path}, is damaged.* Restore it .* or move it aside"):
            start(folder, reuse=True).draw(BOTH)
    assert path.read_bytes() == damaged
    path.unlink()
    assert start(folder).draw(BOTH).rows


def test_state_from_a_newer_version_is_refused(start, folder, tmp_path):
    start(folder).draw(BOTH)
    with contextlib.closing(sqlite3.connect(tmp_path / "state/place.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="newer logitnet"):
        start(folder)
