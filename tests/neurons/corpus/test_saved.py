"""Data sets as pandas, `datasets` and an archiver save them."""

import gzip
import json
import os
import zipfile

import datasets
import pandas
import pyarrow.feather
import pytest

from neurons.commands.data import Inspect
from neurons.config.dataset import Dataset
from neurons.corpus.corpus import open_corpus
from neurons.corpus.prepare import prepare
from neurons.corpus.questions import Question, load_questions
from protocol.errors import InputError
from tests.neurons.corpus.samples import texts, write_text

TEXTS = [
    'She said, "it\'s naïve; no?"\nIt was | so.',
    "地球は丸い。 Привет, мир 🙂",
    "A tab\tand a back\\slash.",
]
TABLES = {
    "text": {"id": [7, 8, 9], "text": TEXTS, "score": [0.5, None, 1.0]},
    "chat": {
        "id": [7, 8, 9],
        "chat": [[{"role": "user", "content": "Go on."}, {"role": "assistant", "content": t}] for t in TEXTS],
    },
    "questions": {
        "question": TEXTS,
        "choices": [{"text": ["it's red", "blue"], "label": ["A", "B"]}] * 3,
        "answerKey": ["B"] * 3,
    },
}
PANDAS = {
    "index.csv": lambda frame, path: frame.to_csv(path),
    "excel.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", encoding="utf-8-sig"),
    "quoted.csv": lambda frame, path: frame.to_csv(path, quoting=1),
    "tabs.tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
    **{f"a.csv.{end}": lambda frame, path: frame.to_csv(path) for end in ("gz", "bz2", "xz", "zip", "zst")},
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
        for orient in ("columns", "records", "index", "split", "table")
    },
    "lines.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "parts": lambda frame, path: frame.assign(part=[0, 0, 1]).to_parquet(path, partition_cols=["part"]),
    "a.feather": lambda frame, path: frame.to_feather(path),
    "inline.xlsx": lambda frame, path: frame.to_excel(path, engine="openpyxl"),
    "shared.xlsx": lambda frame, path: frame.to_excel(path, engine="xlsxwriter"),  # as Excel stores text
    "lower.xlsx": lambda frame, path: frame.to_excel(path, index=False, startrow=2, startcol=1),
}
DATASETS = {
    "saved": lambda data, path: data.save_to_disk(path, num_shards=2),
    "splits": lambda data, path: datasets.DatasetDict(a=data.take(1), b=data.skip(1)).save_to_disk(path),
    "a.csv": lambda data, path: data.to_csv(path),
    "a.json": lambda data, path: data.to_json(path),
    "array.json": lambda data, path: data.to_json(path, lines=False),
    "a.parquet": lambda data, path: data.to_parquet(path),
}


def assert_reads_whole(path, table):
    if table == "questions":
        found = load_questions(path, Dataset())
        assert found == [
            Question(each.subject, text, ("it's red", "blue"), 1)
            for each, text in zip(found, TEXTS, strict=True)
        ]
    else:
        assert texts(path) == ["Go on.\n" * (table == "chat") + text for text in TEXTS]


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", PANDAS)
def test_what_pandas_writes_reads_as_the_clean_text(tmp_path, name, table):
    PANDAS[name](pandas.DataFrame(TABLES[table]), tmp_path / name)
    assert_reads_whole(tmp_path / name, table)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", DATASETS)
def test_what_datasets_writes_reads_as_the_clean_text(tmp_path, name, table):
    DATASETS[name](datasets.Dataset.from_dict(TABLES[table]), tmp_path / name)
    assert_reads_whole(tmp_path / name, table)


def test_a_series_is_read_and_rows_with_no_names_are_refused(tmp_path):
    pandas.Series(TEXTS).to_json(tmp_path / "a.json")
    pandas.Series(TEXTS).to_csv(tmp_path / "a.csv")
    assert texts(tmp_path / "a.json") == texts(tmp_path / "a.csv") == TEXTS
    pandas.DataFrame(TABLES["text"]).to_json(tmp_path / "a.json", orient="values")
    with pytest.raises(InputError, match="a record must be an object"):
        texts(tmp_path / "a.json")


def test_a_saved_data_set_gives_its_rows_without_its_readme_or_later_work(tmp_path):
    datasets.Dataset.from_dict(TABLES["text"]).save_to_disk(folder := tmp_path / "set/train")
    datasets.load_from_disk(folder).map(lambda row: {"text": row["text"].upper()})
    assert any(folder.glob("cache-*.arrow"))
    write_text(folder.parent / "README.md", ["Three short tales."])
    assert texts(folder.parent) == TEXTS
    next(folder.glob("data-*")).unlink()
    with pytest.raises(InputError, match=r"data-00000-of-00001\.arrow is missing"):
        texts(folder.parent)


def test_a_readme_does_not_stand_in_for_data_that_cannot_be_read(tmp_path):
    folder = write_text(tmp_path / "set/README.md", ["Three short tales."]).parent
    (folder / "cover.png").write_bytes(bytes(10_000))
    assert texts(folder) == ["Three short tales."]
    pandas.DataFrame(TABLES["text"]).to_pickle(folder / "train.pkl")
    with pytest.raises(InputError, match=r"more would be skipped than read.*train\.pkl"):
        texts(folder)


def test_a_readme_neither_joins_a_little_json_nor_stands_in_for_much(tmp_path):
    folder = write_text(tmp_path / "set/README.md", ["Three short tales."]).parent
    pandas.DataFrame(TABLES["text"]).to_json(folder / "0.json")
    assert texts(folder) == TEXTS
    for at in range(20):
        (folder / f"{at}.json").write_text(json.dumps({"tale": "Once upon a time. " * 50}))
    with pytest.raises(InputError, match=r"more would be skipped than read.*choose from tale"):
        texts(folder)
    assert len(texts(folder, field="tale")) == 20


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_an_archive_reads_as_its_folder_does_and_its_copy_goes_when_it_does(tmp_path, home):
    members = {"a/b.txt": "First words", "../c.md": "Last words", "__MACOSX/a/b.txt": "\0", "d.png": "?" * 99}
    path = zipped(tmp_path / "a.zip", members)
    assert texts(path) == texts(tmp_path) == ["First words", "Last words"]
    assert [file.parent.name for file in tmp_path.rglob("c.md")] == ["a.zip"]
    assert texts(zipped(path, {"e.txt": "Other words"})) == ["Other words"]
    path.unlink()
    texts(write_text(tmp_path / "f.txt", ["Some words"]))
    assert not list(home.rglob("e.txt"))


@pytest.mark.parametrize("name", ["a.zip", "a.docx", "a.xlsx"])
def test_a_zip_bomb_is_refused_before_it_is_unpacked(tmp_path, home, name):
    path = zipped(tmp_path / name, {f"{at}.txt": b"a" * (1 << 20) for at in range(50)})
    with pytest.raises(InputError, match="over 200 times its size"):
        texts(path)
    assert not list(home.rglob("*.txt"))


def test_an_archive_within_an_archive_is_refused(tmp_path):
    inner = zipped(tmp_path / "inner.zip", {"a.txt": "Some words"})
    with pytest.raises(InputError, match=r"holds inner\.zip, which is compressed itself"):
        texts(zipped(tmp_path / "outer.zip", {"inner.zip": inner.read_bytes()}))


@pytest.mark.parametrize("way", ["zstd", "dictionary"])
def test_an_arrow_bomb_is_refused(tmp_path, way):
    column = pyarrow.array(["a " * 25_000] * 1_000)
    table = pyarrow.table({"text": column.dictionary_encode() if way == "dictionary" else column})
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow", "zstd")
    with pytest.raises(InputError, match="over 200 times its size"):
        open_corpus(Dataset(path=[tmp_path / "a.arrow"]))


def test_a_damaged_arrow_file_is_named(tmp_path):
    datasets.Dataset.from_dict(TABLES["text"]).save_to_disk(tmp_path / "set")
    os.truncate(path := next(tmp_path.glob("set/*.arrow")), path.stat().st_size - 40)
    with pytest.raises(InputError, match=r"cannot read .*\.arrow as Arrow"):
        texts(tmp_path / "set")


def test_a_file_in_a_zip_is_named_by_the_archive(tmp_path, capsys):
    path = zipped(tmp_path / "a.zip", {"in/a.jsonl": '"Some words"\n""\n', "b.xyz": "?"})
    Inspect.parse([str(path), "--json"]).run()
    report = json.loads(capsys.readouterr().out)
    assert report["files"] == [f"{path}/in/a.jsonl"]
    assert report["first_skipped"] == f"{path}/in/a.jsonl, line 2"
    assert report["skipped_files"][0]["path"] == f"{path}/b.xyz"
    zipped(path, {"in/a.jsonl": "{oops"})
    for read in (texts, lambda path: load_questions(path, Dataset())):
        with pytest.raises(InputError, match=f"^{path}/in/a.jsonl, line 1"):
            read(path)


def test_very_many_tiny_documents_in_a_small_archive_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("neurons.corpus.corpus.FREE_DOCUMENTS", 100)
    tiny = "a b\n\n" * 1_000
    (plain := tmp_path / "a.txt").write_text(tiny)
    assert len(texts(plain)) == 1_000
    (packed := tmp_path / "a.txt.gz").write_bytes(gzip.compress(tiny.encode()))
    archive = zipped(tmp_path / "a.zip", {f"{at}.txt": tiny for at in range(5)})  # each alone is within it
    for path in (packed, archive):
        for read in (texts, lambda path: prepare(Dataset(path=[path]), tmp_path / "out", "uint16")):
            with pytest.raises(InputError, match=f"^{path}.* over 4 documents for each byte"):
                read(path)
