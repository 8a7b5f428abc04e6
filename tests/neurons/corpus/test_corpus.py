import errno
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from loguru import logger

from neurons.config.dataset import Dataset
from neurons.corpus import cache
from neurons.corpus.corpus import open_corpus
from neurons.corpus.document import Document, Reading
from neurons.corpus.prepare import prepare
from protocol.errors import InputError
from tests.neurons.corpus.samples import numbered, texts, write_text
from tests.support import ROOT
from utils import progress


def test_folders_and_globs_give_each_file_once_in_order(tmp_path):
    root = tmp_path / "corpus"
    for name in ["b.txt", "a[1].md", "deep/c.txt", ".git/d.txt", "photo.png"]:
        write_text(root / name, [f"from {name}"])
    (root / "deep/loop").symlink_to(root)
    assert texts(root) == ["from a[1].md", "from b.txt", "from deep/c.txt"]
    assert texts(root / "deep/c.txt", root / "*.txt", root / "b.txt") == ["from deep/c.txt", "from b.txt"]
    assert texts(root / "a[1].md") == ["from a[1].md"]
    assert list(open_corpus(Dataset(path=[root])).skipped) == [root / "photo.png"]


def test_a_glob_that_picks_files_by_name_reads_them_as_text(tmp_path):
    for name in ["a.log", "wiki_00", "b.txt"]:
        write_text(tmp_path / name, [f"from {name}"])
    assert texts(tmp_path / "*.log", tmp_path / "wiki_*") == ["from a.log", "from wiki_00"]
    with pytest.raises(InputError, match=r"skipped than read: 26 bytes against 12, such as .*wiki_00"):
        texts(tmp_path / "*")
    assert texts(tmp_path / "*.*") == ["from b.txt"]


def test_json_that_only_describes_a_corpus_is_left_out_unless_it_is_named(tmp_path):
    root = write_text(tmp_path / "corpus/a.txt", ["Some words"]).parent
    files = {
        "dataset_info": {"license": "mit", "homepage": "none"},
        "package": {"name": "my secret project"},
        "vocab": {"text": 5},
        "page": {"title": "A page", "body": "Its words"},
    }
    for name, value in files.items():
        (root / f"{name}.json").write_text(json.dumps(value, indent=1))
    assert texts(root / "package.json") == ["my secret project"]
    assert texts(root) == ["Some words", "Its words"]
    assert texts(root, field="name") == ["Some words", "my secret project"]
    assert prepare(Dataset(path=[root]), tmp_path / "out", "uint16").documents == 2
    assert len(open_corpus(Dataset(path=[root])).skipped) == 3
    with pytest.raises(InputError, match=r"no usable text.*--dataset.field can choose from text"):
        texts(root / "v*.json")


def test_a_subfolder_that_cannot_be_read_is_left_out(tmp_path, monkeypatch):
    root = write_text(tmp_path / "corpus/a.txt", ["Some words"]).parent
    (closed := root / "lost+found").mkdir()
    iterdir = Path.iterdir

    def refuse(path):  # modes do not stop root
        if path == closed:
            raise PermissionError(errno.EACCES, "Permission denied")
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", refuse)
    assert open_corpus(Dataset(path=[root])).skipped == {closed: "not readable: Permission denied"}
    with pytest.raises(InputError, match=r"cannot read .*found: Permission denied"):
        texts(closed)


def test_a_folder_that_holds_logitnet_home_does_not_read_it(tmp_path, home):
    write_text(home / "notes/a.txt", ["Private state"])
    write_text(tmp_path / "b.txt", ["Some words"])
    assert texts(tmp_path) == texts(tmp_path / "*") == texts(tmp_path / "**/*.txt") == ["Some words"]
    assert texts(home / "notes") == ["Private state"]


def test_a_missing_path_is_an_error_with_a_suggestion(tmp_path):
    write_text(tmp_path / "corpus.txt", ["Some words"])
    with pytest.raises(InputError, match=r"Did you mean corpus\.txt"):
        texts(tmp_path / "corpos.txt")


def test_many_files_are_indexed_as_one_with_few_descriptors(tmp_path):
    documents = numbered("a", 300, 3)
    for at in range(150):
        write_text(tmp_path / f"corpus/{at:03}.txt", documents[2 * at : 2 * at + 2])
    write_text(tmp_path / "corpus/007-empty.txt", [])
    before = psutil.Process().num_fds()
    corpus = open_corpus(Dataset(path=[tmp_path / "corpus"]))
    assert [corpus[at].text for at in range(len(corpus))] == documents
    assert psutil.Process().num_fds() - before < 70
    with pytest.raises(IndexError):
        corpus[300]


def test_short_documents_keep_their_index_and_are_counted(tmp_path):
    path = tmp_path / "a.jsonl"
    values = ["Two words", "", "the", None, " \n ", "Hi!", "qzxjv"]
    path.write_text("\n".join(json.dumps({"text": value}) for value in values))
    corpus = open_corpus(Dataset(path=[path]))
    assert [document.is_short for document in corpus] == [False, True, True, True, True, False, False]
    assert corpus.short_documents == 4
    with pytest.raises(InputError, match=r"a.jsonl, line 2: .*under two tokens"):
        texts(path, short_documents="error")


@pytest.mark.parametrize(
    ("name", "documents", "why"),
    [
        ("a.txt", [], "empty"),
        ("a.txt", ["the", "a"], "under two tokens"),
        ("a.png", ["b c"], "no file to read"),
    ],
)
def test_a_corpus_with_nothing_usable_is_an_error(tmp_path, name, documents, why):
    folder = write_text(tmp_path / "corpus" / name, documents).parent
    with pytest.raises(InputError, match=f"no usable text.*{why}"):
        texts(folder)
    corpus = open_corpus(Dataset(path=[folder]), allow_empty=True)
    assert len(corpus) == corpus.short_documents


def test_a_file_is_read_once_until_it_changes(tmp_path, home, monkeypatch):
    path = write_text(tmp_path / "a.txt", ["Old words"])
    texts(path)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "read_documents", None)
        assert texts(path) == ["Old words"]
    write_text(path, ["Newer words"])
    assert texts(path) == ["Newer words"]
    assert len(list(home.rglob("*.part"))) == 1


def test_what_an_earlier_reader_made_of_a_file_is_replaced(tmp_path, home, monkeypatch):
    (path := tmp_path / "a.csv").write_text("id,text\n1,Right words\n")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "FORMAT", cache.FORMAT - 1)
        patch.setattr(cache, "read_documents", lambda *_: iter([Reading(Document("Wrong words"), "line 2")]))
        assert texts(path) == ["Wrong words"]
    assert texts(path) == ["Right words"]
    assert len(list(home.rglob("*.part"))) == 1


def test_a_full_disk_is_reported_with_the_file_and_the_folder(tmp_path, home, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "write_part", fill)
    with pytest.raises(OSError, match=f"cannot index .*a.txt: No space left on device, in {home}"):
        texts(write_text(tmp_path / "a.txt", ["Some words"]))
    assert not list(home.rglob("draft"))


def test_opening_many_files_shows_progress_once_it_has_taken_a_while(tmp_path, monkeypatch):
    for at in range(3):
        write_text(tmp_path / f"corpus/{at}.txt", ["Some words"])
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    lines = []
    sink = logger.add(lines.append, format="{message}")
    texts(tmp_path / "corpus")
    logger.remove(sink)
    assert lines[0].startswith("Opening file 1/3")


def test_the_copy_is_private_and_goes_when_its_source_does(tmp_path, home):
    secret = write_text(tmp_path / "a.txt", ["Secret words"])
    texts(secret)
    (part,) = home.rglob("*.part")
    assert part.stat().st_mode & 0o077 == 0
    (draft := part.with_name("draft")).write_text("Secret wo")  # as a kill leaves it
    secret.unlink()
    texts(write_text(tmp_path / "b.txt", ["Other words"]))
    assert not part.exists() and not draft.exists()


@pytest.mark.parametrize("keep", [0, 3, 30, -1])
def test_a_copy_that_is_cut_short_is_made_again(tmp_path, home, keep):
    path = write_text(tmp_path / "a.txt", ["Some words"])
    texts(path)
    (part,) = home.rglob("*.part")
    part.write_bytes(part.read_bytes()[:keep])
    assert texts(path) == ["Some words"]


@pytest.mark.slow
def test_processes_that_index_at_once_agree_and_import_no_torch(tmp_path):
    path = write_text(tmp_path / "a.txt", ["Some words"] * 50_000)
    code = (
        "import sys; from neurons.sampling import sampler; from tests.neurons.corpus.samples import texts;"
        "print(flush=True); input();"
        "print(len(texts(sys.argv[1])), {'torch', 'transformers'} & set(sys.modules))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    children = [subprocess.Popen([sys.executable, "-c", code, path], **pipes) for _ in range(2)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    assert [child.communicate()[0] for child in children] == ["50000 set()\n"] * 2
