import json
import pickle
import shutil
import struct

import pytest

from neurons.config.dataset import Dataset
from neurons.corpus.corpus import open_corpus
from protocol.errors import InputError
from protocol.vocab.standard import standard_vocabulary
from tests.neurons.corpus.samples import texts, write_mds
from tests.support import shared

THE_DOG_IS = (464, 3290, 318)


def test_every_corpus_from_the_real_writer_gives_its_documents_or_its_refusal():
    expected = json.loads(shared("data/mds/expected.json").read_text())
    assert len(expected["datasets"]) >= 13
    encode = standard_vocabulary().encode
    for name, about in expected["datasets"].items():
        settings = Dataset(path=[shared(f"data/mds/{name}")], tokenizer="gpt2")
        if about["expect"] == "refuse":
            with pytest.raises(InputError, match="must be integers, not float32"):
                open_corpus(settings)
            continue
        corpus = open_corpus(settings)
        assert [encode(document.text) for document in corpus] == expected[about["expect"]], name
        assert [at for at, document in enumerate(corpus) if document.is_short] == about.get(
            "short_indices", []
        )
        if name.startswith("finetune"):
            assert [len(encode(d.text[: d.prompt_chars])) for d in corpus] == expected["prompt_lengths"]


@pytest.mark.parametrize(
    ("encoding", "value", "width", "text"),
    [
        ("ndarray:uint8", bytes([4, 3, 64, 220, 66]), "int64", "a c"),
        ("ndarray", bytes([16, 4, 3]) + struct.pack("<3H", *THE_DOG_IS), "int64", "The dog is"),
        ("ndarray:int32:3", struct.pack("<3i", *THE_DOG_IS), "int64", "The dog is"),
        ("bytes", struct.pack("<3H", *THE_DOG_IS), "uint16", "The dog is"),
        ("bytes", struct.pack("<4q", 464, 50256, 464, 50256), "int64", "The\n\nThe"),
    ],
)
def test_token_columns_are_decoded(tmp_path, encoding, value, width, text):
    assert texts(
        write_mds(tmp_path / "mds", {"ids": encoding}, [[value]]), token_encoding=width, tokenizer="gpt2"
    ) == [text]


@pytest.mark.parametrize(
    ("encoding", "value", "message"),
    [
        ("bytes", struct.pack("<3H", *THE_DOG_IS), "byte length of 6.*int64.*--dataset.token_encoding"),
        ("bytes", struct.pack("<4H", *THE_DOG_IS, 1), "outside the vocabulary.*--dataset.token_encoding"),
        ("ndarray:int32:2", struct.pack("<2i", 1, 50257), "id 50257 is outside.*--dataset.tokenizer"),
        ("ndarray:int32:2", struct.pack("<2i", 1, -100), "id -100 is outside"),
        ("ndarray:int32:2", b"12345", "byte length of 5 does not fit int32"),
        ("pkl", pickle.dumps([1, 2]), "pickle"),
    ],
)
def test_a_bad_column_is_refused_with_its_cause(tmp_path, encoding, value, message):
    with pytest.raises(InputError, match=f"sample 0: .*{message}"):
        texts(write_mds(tmp_path / "mds", {"tokens": encoding}, [[value]]), tokenizer="gpt2")


def test_a_column_that_is_not_asked_for_may_be_anything(tmp_path):
    folder = write_mds(tmp_path / "mds", {"extra": "pkl", "text": "str"}, [[b"junk", b"Some words"]])
    assert texts(folder) == texts(folder / "*") == texts(folder / "index.json") == ["Some words"]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("shard.00000.mds", lambda data: data[:-3], "cut short"),
        ("shard.00000.mds", lambda data: b"\xff" * len(data), "the index says 1"),
        ("index.json", lambda data: data[:-9], "index.json is damaged"),
        ("index.json", lambda data: data.replace(b'"version": 2', b'"version": 3'), "version 3"),
        ("index.json", lambda data: data.replace(b"00000", b"00001"), "shard.00001.mds is missing"),
        ("index.json", lambda data: data.replace(b'"shard.', b'"../shard.'), "outside its folder"),
    ],
)
def test_a_damaged_folder_is_refused_even_after_it_was_indexed(tmp_path, file, change, message):
    folder = write_mds(tmp_path / "mds", {"text": "str"}, [[b"Some words"]])
    assert texts(folder) == ["Some words"]
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        texts(folder)


def test_mds_folders_are_found_inside_a_folder(tmp_path):
    (tmp_path / "all").mkdir()
    write_mds(tmp_path / "all/a", {"text": "str"}, [[b"Some words"]])
    shutil.copytree(tmp_path / "all/a", tmp_path / "all/b")
    assert texts(tmp_path / "all") == ["Some words"] * 2


def test_token_ids_with_no_recorded_tokenizer_are_not_guessed_at(tmp_path):
    folder = write_mds(tmp_path / "mds", {"ids": "ndarray:int32:3"}, [[struct.pack("<3i", *THE_DOG_IS)]])
    (lines := tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": THE_DOG_IS}))
    for path in (folder, lines):
        with pytest.raises(InputError, match=r"does not say whose.*--dataset\.tokenizer"):
            texts(path)
