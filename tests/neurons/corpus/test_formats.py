import bz2
import csv
import gzip
import io
import json
import lzma
import os
import sys
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from neurons.config.dataset import Dataset
from neurons.corpus import files
from neurons.corpus.corpus import open_corpus
from neurons.corpus.structured import read_records
from protocol.errors import InputError
from tests.neurons.corpus.samples import texts

DOCUMENTS = [
    'She said, "naïve; is it not?"\nIt was | more or less.',
    "地球は丸い。 Привет, мир 🙂",
    "A literal <|endoftext|> and a\ttab.",
]
RECORDS = [{"id": at, "text": text, "source": "a book"} for at, text in enumerate(DOCUMENTS)]


def table(delimiter=",", records=RECORDS):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(
        [records[0], *map(dict.values, records)]
    )
    return file.getvalue()


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet(records):
    file = io.BytesIO()
    times = pyarrow.array([1] * len(records), pyarrow.timestamp("ns"))  # as pandas writes them
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records).append_column("seen", times), file)
    return file.getvalue()


CLEAN = {
    "txt": "\n\n".join(DOCUMENTS) + "\n",
    "md": "\n\n".join(DOCUMENTS),
    "jsonl": json_lines(RECORDS),
    "json": json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "csv": table(),
    "tsv": table("\t"),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "xz": lambda text: lzma.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n\n".encode(),
    "nfd": lambda text: unicodedata.normalize("NFD", text).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd frames": lambda text: zstandard.compress(text[:9].encode()) + zstandard.compress(text[9:].encode()),
}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("suffix", CLEAN)
def test_a_corpus_saved_another_way_gives_the_same_documents(save, suffix, way):
    ending = {"gzip": ".gz", "zstd frames": ".zst", "xz": ".xz", "bzip2": ".bz2"}.get(way, "")
    assert texts(save(f"corpus.{suffix}{ending}", SAVED[way](CLEAN[suffix]))) == DOCUMENTS


@pytest.mark.parametrize("suffix", CLEAN)
def test_where_the_reads_fall_makes_no_difference(save, suffix, monkeypatch):
    for size in (5, 7, 64):
        monkeypatch.setattr(files, "CHUNK_BYTES", size)
        assert texts(save(f"{size}.{suffix}", SAVED["crlf"](CLEAN[suffix]))) == DOCUMENTS


LAYOUTS = {
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "pipes.csv": table("|"),
    "title.csv": "Exported text, March\n\n" + table(),
    "padded-title.csv": "Text;;\n;;\n" + table(";"),
    "sep.csv": "sep=;\n" + table(";"),
    "case.CSV": table().replace("id,text,", "ID, Text ,"),
    "gaps.csv": table().replace("book\n", "book\n\n,,\n"),
    "one-column.csv": table(";", [{"text": text} for text in DOCUMENTS]),
    "own-name.csv": "My export\n"
    + table(",", [{"no": at, "essay": text} for at, text in enumerate(DOCUMENTS)]),
    "padded.csv": "id, text\n" + "".join(f"1, {table(',', [{'': text}])[3:]}" for text in DOCUMENTS),
    "joined.csv": table(",", RECORDS[:1]) + table(",", RECORDS[1:]),
    "case.jsonl": json_lines({"Content": text} for text in DOCUMENTS),
    "own-name.jsonl": json_lines({"doc_id": "a1", "essay": text} for text in DOCUMENTS),
    "strings.json": json.dumps(DOCUMENTS),
    "wrapped.json": json.dumps({"meta": {"items": ["a"]}, "Data": RECORDS, "count": 3}),
    "lines.json": json_lines(RECORDS),
    "array.jsonl": json.dumps(RECORDS),
    "plain.parquet": parquet(RECORDS),
    "packed.parquet.gz": gzip.compress(parquet(RECORDS)),
    "no-suffix": CLEAN["txt"],
    "excel-unicode.txt": table("\t").encode("utf-16"),
    "table-with-no-suffix": table(),
    "lines-with-no-suffix": CLEAN["jsonl"],
    "parquet-with-no-suffix": parquet(RECORDS),
    "labels.csv": table(",", [{"review": text, "sentiment": "very good", "tokens": 7} for text in DOCUMENTS]),
    "file-names.jsonl": json_lines(
        {"document": f"a b {at}.pdf", "text": t} for at, t in enumerate(DOCUMENTS)
    ),
    "lists.json": json.dumps({"text": DOCUMENTS, "label": [0, 1, 0]}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_corpus_laid_out_another_way_gives_the_same_documents(save, name):
    assert texts(save(name, LAYOUTS[name])) == DOCUMENTS


def test_a_quotation_mark_is_text_in_a_tsv_written_without_quoting(save):
    path = save("a.tsv", 'id\ttext\n1\tGood day\n2\t"Hello," he said\n')
    assert texts(path) == ["Good day", '"Hello," he said']


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig"])
def test_text_in_another_encoding_is_refused_until_it_is_named(save, codec):
    old = save("old.txt", "The first line\n\nUn café crème".encode("cp1252"))
    with pytest.raises(InputError, match=r"old.txt, line 3: .*--dataset.encoding"):
        texts(old)
    new = save("new.txt", "Déjà vu, in UTF-8".encode(codec))
    assert texts(old, new, encoding="cp1252") == ["The first line", "Un café crème", "Déjà vu, in UTF-8"]


@pytest.mark.parametrize(
    "codec", ["utf-16-le", "utf-16-be", "utf-32-le", "iso2022_jp", "shift_jis", "tis-620"]
)
def test_text_with_no_mark_of_its_encoding_is_read_or_refused_but_never_garbled(save, codec):
    samples = ["ภาษาไทยไม่มีช่องว่าง", "यहाँ मेरे सारे पुराने दस्तावेज रखे", "日本語です", "Привет мир", "Plain"]
    for at, text in enumerate(samples):
        if text.encode(codec, "replace").decode(codec) != text:
            continue
        path, other = save(f"{at}.txt", (text * 2).encode(codec)), save("utf-8.txt", "\ufeffDéjà vu")
        assert texts(path, other, encoding=codec) == [text * 2, "Déjà vu"]
        try:
            assert texts(path) == [text * 2]
        except InputError as error:
            assert "--dataset.encoding" in str(error)


def test_control_characters_are_text(save):
    assert texts(save("a.txt", "A bell \x07 and a nul \x00 in some words")) == [
        "A bell \x07 and a nul \x00 in some words"
    ]


FAULTS = {
    "broken.jsonl": ('{"text": "a b"}\n\n{"text": "a b\n', "line 3: this is not valid JSON"),
    "broken.json": ('[\n{"text": "a b"},\n{"text": oops}]', "line 3: this is not valid JSON"),
    "cut.json": ('[{"text": "a b"},\n{"text": "c d"}', "line 2: .*cut short"),
    "late.jsonl": ('{"title": "a b"}\n{"title": "c d", "text": "e f"}', "line 1: there is no field 'text'"),
    "half.jsonl": (
        '{"prompt": "a b"}\n{"prompt": "c d", "response": "e"}',
        "line 1: there is no field 'response'",
    ),
    "labels.csv": ("id,label\n1,good\n2,bad\n", "the fields are id and label.*--dataset.field"),
    "nan.json": ('[{"text": "a b",\n"score": NaN}]', "line 2: .*Write NaN as null"),
    "chat.csv": (
        'messages\n"[{""role"": ""user"", ""content"": ""a b"\n',
        "line 2: the chat .* is cut short",
    ),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    "cut.txt.xz": (lzma.compress(CLEAN["txt"].encode())[:-9], "damaged or cut short"),
    "cut.txt.bz2": (bz2.compress(CLEAN["txt"].encode())[:-9], "damaged or cut short"),
    "cut.zip": (b"PK\x03\x04....", "damaged or cut short"),
    "table.txt": ("Ann\tGood day\nBob\tGood night\nAnn\tFarewell\n", "looks like a table; --dataset.split"),
    "turn.jsonl": ('{"messages": [{"role": "user", "says": "a b"}]}', "line 1: each turn must have"),
    "lacking.jsonl": ('{"text": "a b"}\n{"title": "c d"}', "line 2: there is no field 'text'"),
    "number.jsonl": ('{"text": "a b"}\n{"text": 7}', "line 2: the field 'text' holds int"),
    "floats.jsonl": ('{"tokens": [1, 2.5]}', "line 1: .*a list of float"),
    "surrogate.jsonl": ('{"text": "a \\ud83d"}', "line 1: .*not valid Unicode"),
    "two.jsonl": ('{"text": "a b", "body": "c d"}', "the fields are text and body.*--dataset.field"),
    "unknown.csv": ("left,right\na b,c d\n", "'left, right' is a header.*--dataset.field"),
    "twice.csv": ("text,Text\na b,c d\n", "two fields are named 'text'"),
    "ragged.csv": ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: the row has 3 columns and the header 2"),
    "open.csv": ('id,text\n1,a b\n2,"c d\n3,e f\n', "line 3: a quoted cell is not closed"),
    "headless.csv": (
        "This first line is a document and not a name\nAnd so is this\n",
        "is a header.*column_1",
    ),
    "deep.jsonl": ('{"text": "a b", "x": ' + "[" * 65 + "]" * 65 + "}", "line 1: .*cap of 64 levels"),
    "deeper.json": ("[" * 100_000, "line 1: .*cap of 64 levels"),
    "cut.txt.gz": (gzip.compress(CLEAN["txt"].encode())[:-9], "damaged or cut short"),
    "cut.txt.zst": (zstandard.compress(CLEAN["txt"].encode())[:-9], "damaged or cut short"),
    "cut.parquet": (parquet(RECORDS)[:-9], "as Parquet"),
    "zip.txt": (b"PK\x03\x04....", "zip archive"),
    "binary.txt": (bytes(range(9)) * 50, "not UTF-8 text"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_with_its_file_and_line(save, name):
    content, message = FAULTS[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        texts(save(name, content))


@pytest.mark.parametrize(("name", "head"), [("a.txt", "ok\n"), ("a.json", '[\n"'), ("a.csv", 'text\n"')])
@pytest.mark.slow
def test_an_endless_line_is_refused(save, name, head):
    with pytest.raises(InputError, match=r"line 2: .*cap of 16,777,216 characters"):
        texts(save(name, head + "a" * (18 << 20)))


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.txt.gz", gzip.compress),
        ("a.txt.zst", zstandard.compress),
        ("a.xz", lzma.compress),
        ("a.bz2", bz2.compress),
    ],
)
@pytest.mark.slow
def test_a_decompression_bomb_is_refused_and_leaves_nothing(save, home, name, pack):
    with pytest.raises(InputError, match="over 200 times its size"):
        texts(save(name, pack((b"a" * 1023 + b"\n") * 1024) * 2_000))
    assert sum(path.stat().st_size for path in home.rglob("*") if path.is_file()) == 0


def test_text_with_no_blank_line_is_split_at_line_ends(save):
    whole = "\n".join(f"line {number} of a long log" for number in range(100_000))
    documents = texts(save("log.txt", whole))
    assert len(documents) == 3
    assert "\n".join(documents) == whole


@pytest.mark.parametrize(
    ("record", "field", "prompt", "response"),
    [
        ({"Prompt": "Why?", "Response": " So."}, None, "Why?", " So."),
        ({"instruction": "Add.", "input": "", "output": "Done."}, None, "Add.\n", "Done."),
        ({"messages": [{"content": "Hi"}, {"content": "Hello"}]}, None, "Hi\n", "Hello"),
        ({"q": "Why?", "a": "So.", "text": "x"}, "Q,a", "Why?\n", "So."),
        ({"meta": {"Story": "Once upon"}, "text": "x"}, "meta.story", "", "Once upon"),
        ({"input_ids": [464, 3290]}, None, "", "The dog"),
    ],
)
def test_a_record_is_split_into_prompt_and_response(save, record, field, prompt, response):
    (document,) = open_corpus(
        Dataset(path=[save("a.jsonl", json.dumps(record))], field=field, tokenizer="gpt2")
    )
    assert (document.text, document.prompt_chars) == (prompt + response, len(prompt))


def test_an_input_that_the_first_record_lacks_is_part_of_a_later_prompt(save):
    records = [
        {"instruction": "Greet.", "output": "Hi."},
        {"instruction": "Add.", "input": "1 2", "output": "3."},
    ]
    assert texts(save("a.jsonl", json_lines(records))) == ["Greet.\nHi.", "Add.\n1 2\n3."]


def test_a_remark_or_a_missing_number_does_not_unsettle_the_only_text_field(save):
    records = [{"score": 1, "essay": "a b c"}, {"score": "N/A", "essay": "d e f", "lang": "en"}]
    records.append({"score": "1e-5", "essay": "g h i"})
    assert texts(save("a.jsonl", json_lines(records))) == ["a b c", "d e f", "g h i"]


def test_every_turn_of_openais_chat_format_is_read(save):
    call = {"name": "weather", "arguments": "{}"}
    picture = {"type": "image_url", "image_url": {"url": "sky.png"}}
    turns = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [picture, {"type": "text", "text": "Will it rain?"}]},
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": "dry"},
        {"role": "assistant", "content": None, "function_call": call},
        {"role": "assistant", "audio": {"id": "b"}},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Ask later."}]},
        {"role": "assistant", "content": None, "refusal": "I cannot say."},
    ]
    (document,) = open_corpus(Dataset(path=[save("a.jsonl", json.dumps({"messages": turns}))]))
    assert document.text == "Be brief.\nWill it rain?\ndry\nAsk later.\nI cannot say."
    assert document.text[document.prompt_chars :] == "I cannot say."


ASKED, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "It's so."}
CHATS = {
    "any name": {"dialogue": [ASKED, ANSWER], "prompt": "Why?"},
    "a list alone": [ASKED, ANSWER],
    "two lists": {"prompt": [ASKED], "completion": [ANSWER]},
    "a string of JSON": {"chat": json.dumps([ASKED, ANSWER])},
    "as Python prints it": {"chat": str([ASKED, ANSWER])},
    "a list for each key": {"conversations": {"from": ["human", "gpt"], "value": ["Why?", "It's so."]}},
    "a help desk's": {
        "chat": [{"sender": "Customer", "text": "Why?"}, {"sender": "Agent", "text": "It's so."}]
    },
    "LangChain's": {
        "messages": [{"type": "human", "content": "Why?"}, {"type": "ai", "content": "It's so."}]
    },
    "a call of a tool": {"chat": [ASKED, {"from": "function_call", "value": "{}"}, ANSWER]},
    "a picture": {
        "chat": [ASKED | {"content": [{"type": "image", "text": None}, {"text": "Why?"}]}, ANSWER],
    },
}


@pytest.mark.parametrize("shape", CHATS)
def test_a_chat_is_known_by_its_shape(save, shape):
    (chat,) = open_corpus(Dataset(path=[save("a.jsonl", json.dumps(CHATS[shape]))]))
    assert (chat.text, chat.turns) == ("Why?\nIt's so.", (("user", 0, 4), ("assistant", 5, 13)))


def test_alpacas_system_message_and_history_come_before_the_instruction(save):
    last = {"instruction": "Add.", "input": "1 2", "output": "3."}
    records = [last, last | {"system": "Be brief.", "history": [["Hi.", "Good day."]]}]
    chats = open_corpus(Dataset(path=[save("a.jsonl", json_lines(records))]))
    end = [("user", "Add.\n1 2"), ("assistant", "3.")]
    assert [[(role, chat.text[start:stop]) for role, start, stop in chat.turns] for chat in chats] == [
        end,
        [("system", "Be brief."), ("user", "Hi."), ("assistant", "Good day."), *end],
    ]


def test_a_known_name_does_not_beat_far_longer_text(save):
    path = save("a.csv", table(",", [{"Article": "A-10023", "Description": text} for text in DOCUMENTS]))
    with pytest.raises(InputError, match=r"article and description\. Choose with --dataset\.field"):
        texts(path)
    assert texts(path, field="description") == DOCUMENTS


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv"])
def test_a_pipe_is_read(suffix):
    source, sink = os.pipe()
    with open(source), open(sink, "w") as file:  # noqa: PTH123
        file.write(CLEAN[suffix])
        file.close()
        assert texts(f"/dev/fd/{source}") == texts(f"/dev/fd/{source}") == DOCUMENTS


def test_a_table_in_a_text_file_is_plain_text_once_it_is_split(save):
    assert texts(save("a.txt", "id\ttext\n1\tGood day"), split="file") == ["id\ttext\n1\tGood day"]


def test_zstd_with_the_longest_window_is_read(save):
    text = CLEAN["txt"].encode()
    window, last_raw_block = bytes([(31 - 10) << 3]), (len(text) << 3 | 1).to_bytes(3, "little")
    frame = zstandard.FRAME_HEADER + b"\0" + window + last_raw_block + text
    assert zstandard.get_frame_parameters(frame).window_size == 1 << 31
    assert texts(save("a.txt.zst", frame)) == DOCUMENTS


@pytest.mark.parametrize(
    ("suffix", "head", "tail"),
    [("txt", "a b", "c"), ("jsonl", '"a b"', '"c"'), ("json", '["a b",', '"c"]'), ("csv", "text\na b", "c")],
)
def test_a_long_run_of_blank_lines_is_counted(save, suffix, head, tail):
    path = save(f"a.{suffix}.gz", gzip.compress((head + "\n \n" * 1_000_000 + tail).encode()))
    line = 2_000_001 + head.count("\n")
    assert open_corpus(Dataset(path=[path])).first_short == f"{path}, line {line}"


def test_records_keep_their_fields_and_line(save):
    path = save("quiz.csv", "A quiz\nQuestion;Answer\n\nWhy?;B\n")
    (record,) = read_records(path, names=["question"])
    assert (record.fields, record.where) == ({"question": "Why?", "answer": "B"}, f"{path}, line 4")


def test_parquet_without_pyarrow_names_the_extra(save, monkeypatch):
    path = save("a.parquet", parquet(RECORDS))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="install parquet"):
        texts(path)


def test_a_documents_list_of_tags_is_not_taken_for_its_text(tmp_path):
    path = tmp_path / "one.json"
    for field, flag in (("content", None), ("story", "story")):
        path.write_text(json.dumps({field: "The real article.", "items": ["tag one", "tag two"]}))
        assert texts(path, field=flag) == ["The real article."]
    path.write_text(json.dumps({"items": ["tag one", "tag two"], "body": "The real article."}))
    with pytest.raises(InputError, match="'body' follows a list"):
        texts(path)


def test_a_bad_byte_far_down_is_named_by_its_line(save):
    path = save("late.txt", ("plain words\r" * 100_000 + "\rcafé naïve").encode("cp1252"))
    with pytest.raises(InputError, match="line 100002: this is not UTF-8"):
        texts(path)
    assert texts(path, encoding="cp1252")[-1] == "café naïve"


@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
def test_a_first_accent_far_down_and_at_the_very_end_is_read_right_under_the_flag(save, codec):
    path = save("late.txt", ("plain words\n" * 100_000 + "\nUn café").encode(codec))
    assert texts(path, encoding="cp1252")[-1] == "Un café"


def test_an_error_in_a_pipe_names_the_pipe():
    source, sink = os.pipe()
    with open(source), open(sink, "w") as file:  # noqa: PTH123
        file.write('{"text": "Some words"}\n{oops\n')
        file.close()
        with pytest.raises(InputError, match=f"^/dev/fd/{source}, line 2"):
            texts(f"/dev/fd/{source}")


@pytest.mark.parametrize("deep", [{"a": {"parts": DOCUMENTS}}, DOCUMENTS, [{"context": DOCUMENTS[0] * 9}]])
def test_a_title_never_stands_in_for_text_that_lies_deeper(save, deep):
    with pytest.raises(InputError, match=r"the fields are title and mapping\. Choose with --dataset\.field"):
        texts(save("export.json", json.dumps([{"title": "On mills", "mapping": deep}] * 2)))


def test_an_export_whose_turns_have_a_sender_is_a_chat(save):
    turns = [{"sender": "human", "text": "Is it open?"}, {"sender": "AI", "text": "It is."}]
    path = save("export.jsonl", json.dumps({"name": "Opening hours", "chat_messages": turns}))
    (document,) = open_corpus(Dataset(path=[path]))
    assert document.text == "Is it open?\nIt is."
    assert [turn.role for turn in document.turns] == ["user", "assistant"]


def test_prose_that_begins_with_a_known_name_and_a_comma_is_no_table(save):
    prose = "Text, as we know it\nIs old, and still in use"
    assert texts(save("a.txt", prose)) == [prose]
