"""Tables are read whole or refused with the flag that settles it, and never misread."""

import csv
import io
import random
from collections import Counter

import pytest

from neurons.config.dataset import Dataset
from neurons.corpus.reader import read_documents
from neurons.corpus.sources import Source
from protocol.errors import InputError

NOTES = ["The ferry leaves at nine", "Bring a coat, since it may rain", "Tickets are sold on board"]


@pytest.fixture
def read(tmp_path):
    def read(content, **settings):
        (path := tmp_path / "table.csv").write_bytes(content.encode())
        return [document.text for document, *_ in read_documents(Source(path, "csv"), Dataset(**settings))]

    return read


def written(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def unquoted(notes):
    return "id\ttext\n" + "".join(f"{at}\t{note}\n" for at, note in enumerate(notes))


@pytest.mark.parametrize("first", [["id", 1, 2, 3], ["room", "hall", "deck", "bar"]])
@pytest.mark.parametrize("kinds", [["text", "photo", "photo"], ["photo", "text", "photo"]])
def test_a_cell_that_says_text_does_not_make_its_row_the_header(read, first, kinds):
    table = written(zip(first, ["kind", *kinds], ["note", *NOTES], strict=True))
    assert read(table) == read(table, field="note") == NOTES


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        (list(enumerate(NOTES)), 2),
        ([(note, 4.5) for note in NOTES], 1),
        ([("2031-05-04", "text", note) for note in NOTES], 3),
        ([[note] for note in NOTES], 1),
        ([("comment", note) for note in NOTES], 2),
        (list(zip(["NA", 4, 5], NOTES, strict=True)), 2),
        ([["Timetable"], *enumerate(NOTES)], 2),
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_with_no_header_loses_no_row(read, rows, column, delimiter):
    table = written(rows, delimiter=delimiter)
    with pytest.raises(InputError, match=r"is a header.*--dataset\.field.*column_"):
        read(table)
    assert read(table, field=f"column_{column}") == NOTES


@pytest.mark.parametrize(
    ("title", "header"),
    [
        ("Exported on,2031-05-04\n", ["id", "text"]),
        ("Author,Ann\n\n", ["id", "text"]),
        ("Notes, tips, and warnings\n", ["id", "text"]),
        ("Messages\nfor the crew\n", ["id", "text"]),
        ("Notes for the crew\n", ["text"]),
        ("Notes\n\n", ["text"]),
        ("# Exported in May\n# by the office\n", ["text"]),
        ("sep=,\n", ["text"]),
        ("Notes, spring\n", ["id", "text"]),
        ("", ["2031", "text"]),
        ("", ["", "text"]),
        ("", ["", "0"]),
        ("", ["crew_note"]),
        ("", ["2031", "note"]),
        ("Author,Ann\n", ["id", "essay"]),
        ("My export\n\n", ["note"]),
        ("Notes\n", ["How would you rate the crossing out of five stars?", "Text"]),
    ],
)
def test_the_header_is_found_under_titles_and_by_any_name(read, title, header):
    rows = [[at, note][-len(header) :] for at, note in enumerate(NOTES)]
    assert read(title + written([header, *rows])) == NOTES


@pytest.mark.parametrize(
    ("head", "beside"),
    [
        ([["room", "essay"]], ["hall"]),
        ([["Crew note"]], []),
        ([["Your notes on the crossing"]], []),
    ],
)
def test_a_header_that_is_in_doubt_is_settled_by_the_field(read, head, beside):
    table = written([*head, *([*beside, note] for note in NOTES)])
    with pytest.raises(InputError, match=r"--dataset\.field"):
        read(table)
    assert read(table, field=head[-1][-1]) == NOTES


@pytest.mark.parametrize("notes", [['"Open at one end', *NOTES, 'a gap of 3"'], [*NOTES, '"All aboard"']])
def test_quotation_marks_that_fit_two_readings_are_settled_by_a_flag(read, notes):
    with pytest.raises(InputError, match=r"line \d: .*quotation mark.*--dataset\.quotes"):
        read(unquoted(notes))
    assert read(unquoted(notes), quotes=False) == notes
    assert '"' not in "".join(read(unquoted(notes), quotes=True))


def test_quotation_marks_that_no_cell_needs_are_not_dropped_unasked(read):
    quoted = [f'"{note}"' for note in NOTES]
    with pytest.raises(InputError, match=r"--dataset\.quotes"):
        read(unquoted(quoted))
    assert read(unquoted(quoted), quotes=False) == quoted


def test_a_short_first_row_is_not_taken_for_a_header(read):
    for table in ([["Great"], *([note] for note in NOTES)], [[note, "good"] for note in ["Great", *NOTES]]):
        with pytest.raises(InputError, match=r"'Great.*' is a header"):
            read(written(table))
        assert read(written(table), field="column_1") == ["Great", *NOTES]


def test_one_column_of_sentences_is_not_cut_at_its_commas(read):
    notes = ["Well, it came, and it works.", "No, I would not, thanks."]
    assert read("\n".join(["review", *notes])) == read("\n".join(notes), field="column_1") == notes


def test_a_quotation_mark_far_down_an_unquoted_tsv_is_text(read):
    notes = [*NOTES * 100, '"Mind the gap," she said', *NOTES]
    assert read(unquoted(notes)) == notes


def test_a_quoted_tsv_that_is_cut_short_is_not_taken_for_an_unquoted_one(read):
    table = written([["id", "text"], [1, 'She said "go"'], [2, 'He said "stay"']], delimiter="\t")
    with pytest.raises(InputError, match="quotation mark"):
        read(table[:-6])


def test_a_very_wide_table_is_read(read):
    rows = [[*(f"c{at}" for at in range(20_000)), "text"], [*range(20_000), NOTES[0]]]
    assert read(written(rows)) == NOTES[:1]


PIECES = ["text", "id", "note", "content", "kind", '"', '""', "'", "\\", "7", "naïve", "two words", " "]
PIECES += [",", ";", "|", "\t", "\n", "\n\n", "\r\n"]


def random_table(dice):
    """The file, the name of its text column, its quoting, and each column's cells."""
    column = dice.choice(["text", "Content", "note"])
    header = [column, *dice.sample(["id", "kind", "room", "score"], dice.randrange(4))]
    dice.shuffle(header)
    dialect = {"delimiter": dice.choice(",;|\t"), "lineterminator": dice.choice(["\n", "\r\n"])}
    dialect["quoting"] = dice.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    pieces = PIECES
    if dialect["delimiter"] == "\t" and len(header) > 1 and dice.random() < 0.3:
        dialect |= {"quoting": csv.QUOTE_NONE, "quotechar": None}
        pieces = [piece for piece in PIECES if not set(piece) & set("\t\n")]

    def cell(name, at):
        text = "".join(dice.choices(pieces, k=dice.choice([1, 1, 2, 3, 6])))
        if name in ("id", "score"):
            return at
        return text if text.strip("7, \t\r\n") or (text.strip() and column != "note") else "kind"

    rows = [[cell(name, at) for name in header] for at in range(dice.choice([1, 2, 5, 30]))]
    rows = [row for row in rows if len(header) == 1 or row != header]  # as `cat` leaves one, it is dropped
    if pieces is not PIECES:  # or else a writer that quotes might have made the same bytes of other cells
        rows.append([0 if name in ("id", "score") else 'a 15" screen' for name in header])
    title = dice.choice([[], [], [["Notes of the crew"], []]])
    cells = {name: [str(row[at]).replace("\r\n", "\n") for row in rows] for at, name in enumerate(header)}
    return written([*title, header, *rows], **dialect), column, dialect["quoting"], cells


@pytest.mark.slow
def test_a_random_table_is_read_whole_or_refused(read):
    refused, tables = 0, 1_000
    for seed in range(tables):
        content, column, quoting, cells = random_table(random.Random(seed))
        assert read(content, field=column, quotes=quoting != csv.QUOTE_NONE) == cells[column], seed
        try:  # every column has as much text, so one with no known name may lose to another
            assert read(content) in (cells.values() if column == "note" else [cells[column]]), seed
        except InputError as error:
            refused += "which field" not in str(error)
    assert refused < tables / 10


WORDS = ["the", "ferry", "leaves", "at", "nine,", "so", "bring", "a", "coat;", "it", "may", "rain", '"soon"']
BESIDE = {  # columns that are not the text
    "number": lambda dice: dice.randrange(10**6),
    "code": lambda dice: f"A-{dice.randrange(10**5)}",
    "hash": lambda dice: f"{dice.getrandbits(256):x}",
    "file": lambda dice: f"{dice.choice(['reports/', 'Annual report '])}{dice.randrange(10**4)}.pdf",
    "label": lambda dice: dice.choice(["very good", "not so good", "text", "comment", "id"]),
    "date": lambda dice: f"2031-05-{dice.randrange(1, 29):02} 10:{dice.randrange(60):02}",
}
KNOWN = ["text", "content", "body", "document", "article", "tokens", "id", "label", "review"]
UNKNOWN = ["essay", "ref", "Kind", "col a", "Beschreibung"]


@pytest.mark.slow
def test_ids_file_names_and_labels_never_stand_in_for_the_text(read):
    outcomes = Counter()
    for seed in range(400):
        dice = random.Random(seed)
        count = dice.choice([3, 10, 40])
        notes = [" ".join(dice.choices(WORDS, k=dice.randrange(12, 30))) for _ in range(count)]
        others = dice.sample(list(BESIDE), dice.randrange(1, 4))
        columns = [notes, *([BESIDE[kind](dice) for _ in notes] for kind in others)]
        names = dice.sample(KNOWN + UNKNOWN, len(columns))
        order = dice.sample(range(len(columns)), len(columns))
        header = [[names[at] for at in order]] * (dice.random() < 0.8)
        rows = zip(*(columns[at] for at in order), strict=True)
        table = written(
            [*dice.choice([[], [["Crew notes"], []]]), *header, *rows], delimiter=dice.choice(",;\t|")
        )
        flag = names[0] if header else f"column_{order.index(0) + 1}"
        assert read(table, field=flag, quotes=True) == notes, seed
        try:
            assert read(table) == notes, seed
            outcomes["read"] += 1
        except InputError as error:
            assert "--dataset." in str(error), seed
            outcomes["refused"] += bool(header)
    assert outcomes["read"] > outcomes["refused"] > 0
