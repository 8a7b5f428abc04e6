import contextlib
import random
import re
import shutil
import sqlite3
import unicodedata
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from loguru import logger

from neurons.config.dataset import Dataset, ValidatorDataset
from neurons.corpus.prepare import prepare
from neurons.corpus.supply import Finished, Order, OutOfText, Supply
from protocol.errors import InputError
from protocol.vocab.standard import standard_vocabulary
from tests.neurons.corpus.samples import numbered, write_text
from tests.support import shared

BOTH = Order(token_rows=2, row_tokens=72, span_rows=6, context_bytes=160, span_bytes=160)
SPANS = replace(BOTH, token_rows=0)
WORD = re.compile(r"[a-z]\d+w\d+x*\.")


@pytest.fixture
def folder(tmp_path):
    return write_text(tmp_path / "corpus/a.txt", numbered("a", 12, 300)).parent


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*paths, state="state", reuse=False, seed=1, **settings):
            settings = ValidatorDataset(path=list(paths), seed=seed, **settings)
            return stack.enter_context(contextlib.closing(Supply(settings, tmp_path / state, reuse=reuse)))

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
    batches = drain(start(path), Order(0, 0, 40, 64, 256))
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
    batch = start(path).draw(Order(64, 72, 0, 0, 0))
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
    assert (tmp_path / "state/supply.sqlite").stat().st_mode & 0o077 == 0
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


def test_no_mix_of_row_sizes_seeds_and_restarts_repeats_text(start, folder):
    dice, batches = random.Random(0), []
    with pytest.raises(OutOfText):
        while True:
            sizes = [dice.randrange(3), dice.choice([9, 72]), dice.randrange(1, 9)]
            order = Order(*sizes, dice.choice([16, 160]), dice.choice([16, 100, 600]))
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
    with pytest.raises(OutOfText):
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
        lambda data: data[:4096] + b"\xff" * 4096 + data[8192:],
    ],
    ids=["empty", "cut short", "garbage", "plan", "ledger"],
)
def test_damaged_state_is_kept_aside_and_reported(start, folder, tmp_path, warnings, damage):
    start(folder).draw(BOTH)
    path = tmp_path / "state/supply.sqlite"
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert start(folder).draw(BOTH).rows
    (aside,) = path.parent.glob("*damaged*")
    assert aside.read_bytes() == damaged
    assert len(warnings) == 1 and aside.name in warnings[0]


def test_state_from_a_newer_version_is_refused(start, folder, tmp_path):
    start(folder).draw(BOTH)
    with contextlib.closing(sqlite3.connect(tmp_path / "state/supply.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="newer logitnet"):
        start(folder)
