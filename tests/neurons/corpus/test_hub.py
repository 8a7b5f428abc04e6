"""Data sets by name, from a stand-in hub on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

from neurons.commands.data import Inspect
from neurons.config.dataset import Dataset
from neurons.corpus.corpus import open_corpus
from neurons.corpus.hub import download
from neurons.corpus.sources import Origin
from protocol.errors import InputError
from tests.hub import hub  # noqa: F401
from tests.neurons.corpus.samples import logged, numbered, texts
from tests.support import Process, run

NAME, COMMIT, OLDER, TOKEN = "hf://datasets/lab/tales", "a" * 40, "b" * 40, "hf_test"
REVISIONS = {"main": COMMIT, "v1": OLDER, "refs/convert/parquet": OLDER, COMMIT: COMMIT, OLDER: OLDER}
PAGE = 2
HUB_CACHE = Path(constants.HF_HUB_CACHE)


class DataSets(BaseHTTPRequestHandler):
    """Serves lab/tales: the server's `files`, and what is in its `info`."""

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)  # noqa: F811
        _, found, rest = url.path.partition("/datasets/lab/tales")
        call, revision, file = [*map(unquote, rest[1:].split("/", 2)), "", ""][:3]
        is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not found or (hub.info.get("private") and not is_known):
            return self.send(401, {"X-Error-Code": "RepoNotFound"})
        if not (commit := REVISIONS.get(revision or "main")):
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.files if commit == COMMIT else {"old.txt": b"Older words"}
        if call == "tree":
            start = int(parse_qs(url.query).get("cursor", [0])[0])
            entries = [{"type": "file", "oid": "0", "size": len(files[f]), "path": f} for f in files]
            more = {"Link": f'<{hub.url}{url.path}?cursor={start + PAGE}>; rel="next"'}
            return self.send(200, more if entries[start + PAGE :] else {}, entries[start : start + PAGE])
        if call != "resolve":
            return self.send(200, {}, {"id": "lab/tales", "sha": commit, "private": False} | hub.info)
        if hub.info.get("gated") and not is_known:
            return self.send(401, {"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}
        hub.requests += [file] * (self.command == "GET")
        return self.send(200, headers, files[file], cut=hub.requests.count(file) <= hub.breaks)

    do_HEAD = do_GET

    def send(self, status, headers, body=b"", cut=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


def lines(*documents):
    return "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()


@pytest.fixture
def tales(hub, monkeypatch):  # noqa: F811
    """Five shards, which take three pages to list, among files that are not data."""
    hub.RequestHandlerClass, hub.info, hub.breaks = DataSets, {}, 0
    hub.files = {f"data/train-{at}.jsonl": lines(f"Tale number {at}") for at in range(5)}
    hub.files |= {"README.md": b"Five tales.", "cover.png": b"?", "make.py": b"x = 1", ".gitattributes": b"*"}
    Path(constants.HF_HUB_CACHE).mkdir()
    for model in HUB_CACHE.glob("models--*gpt2"):  # the standard tokenizer
        Path(constants.HF_HUB_CACHE, model.name).symlink_to(model)
    monkeypatch.setenv("HF_TOKEN", "hf_nobody")
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)
    download.cache_clear()
    yield hub
    download.cache_clear()


TALES = [f"Tale number {at}" for at in range(5)]


def test_only_the_data_is_fetched_from_every_page_and_its_commit_is_kept(tales):
    corpus = open_corpus(Dataset(path=[NAME]))
    assert [document.text for document in corpus] == TALES
    assert corpus.origins == [Origin(NAME, COMMIT, public=True)]
    assert tales.requests == [f"data/train-{at}.jsonl" for at in range(5)]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("/data", TALES),
        ("/data/train-3.jsonl", TALES[3:4]),
        ("/data/*-[01].jsonl", TALES[:2]),
        ("/**/*.jsonl", TALES),
        ("@v1", ["Older words"]),
        (f"@{OLDER}/old.txt", ["Older words"]),
        ("@refs/convert/parquet/old.txt", ["Older words"]),
    ],
)
def test_a_name_takes_a_revision_and_a_path_or_a_glob(tales, ending, expected):
    assert texts(NAME + ending) == expected
    assert len(tales.requests) == len(expected)


@pytest.mark.parametrize("card", [False, True])
def test_several_splits_are_listed_and_the_advice_works(tales, card):
    tales.files |= {"data/test-0.jsonl": lines("Held out"), "fr/train.jsonl": lines("Un conte")}
    splits = [{"split": split, "path": f"data/{split}-*"} for split in ("test", "train")]
    configs = [{"config_name": "en", "data_files": splits}, {"config_name": "fr", "data_files": "fr/*"}]
    tales.info = {"cardData": {"configs": configs}} if card else {}
    with pytest.raises(InputError, match=r"3 splits or configurations: data/test.*data/train.*fr/") as error:
        texts(NAME)
    assert not tales.requests
    assert texts(str(error.value).split("'")[1]) == ["Held out"]
    assert texts(f"{NAME}/fr") == ["Un conte"]


@pytest.mark.parametrize(
    ("name", "info", "cause"),
    [
        ("hf://datasets/lab/other", {}, "is not on the hub, or is private"),
        (NAME, {"private": True}, "is not on the hub, or is private"),
        (NAME, {"gated": "manual"}, "is gated"),
        (f"{NAME}@v9", {}, "a revision that the data set does not have"),
        (f"{NAME}/nothing", {}, "no data files in nothing"),
        ("hf://datasets/tales", {}, "Write hf://datasets/OWNER/NAME"),
    ],
)
def test_what_cannot_be_had_ends_with_one_line(tales, name, info, cause):
    tales.info = info
    with pytest.raises(InputError, match=f"^hf://[^\n]*{cause}[^\n]*$"):
        texts(name)


@pytest.mark.parametrize(("info", "public"), [({"private": True}, False), ({"gated": "manual"}, True)])
def test_a_token_opens_a_data_set_and_only_a_private_one_is_not_public(tales, monkeypatch, info, public):
    tales.info = info
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert open_corpus(Dataset(path=[NAME])).public == public


def test_a_download_that_breaks_off_is_tried_again_and_never_read_in_part(tales, caplog):
    tales.breaks = 100
    with pytest.raises(InputError, match="could not be downloaded whole"):
        texts(NAME)
    tales.breaks = 2
    assert texts(NAME) == TALES
    assert not caplog.records


def test_with_no_hub_the_last_download_is_read(tales):
    texts(NAME)
    download.cache_clear()
    tales.RequestHandlerClass = lambda *_: None  # it hangs up
    with logged() as said:
        assert open_corpus(Dataset(path=[NAME])).origins == [Origin(NAME, COMMIT, public=True)]
    assert "cannot be reached" in said[0]
    with pytest.raises(InputError, match="not downloaded yet, and the hub cannot be reached"):
        texts(f"{NAME}@v1")


def test_inspect_takes_a_name_as_a_domain(tales, capsys):
    Inspect.parse(["--dataset.domains", f"tales={NAME}"]).run()
    assert f"in {NAME} (commit {COMMIT[:12]}, public)" in capsys.readouterr().out


@pytest.mark.slow
def test_a_validator_and_compare_run_on_a_data_set_by_name_and_say_that_it_is_public(tales, tmp_path):
    tales.files = {"train.jsonl": lines(*numbered("a", 200, 30))}
    (tmp_path / "models.py").write_text(
        "import numpy\nclass Uniform:\n    tokens = [bytes([byte]) for byte in range(256)]\n"
        "    def predict(self, rows):\n        return numpy.zeros((len(rows), 256))\n"
        "class Same(Uniform): pass\n"
    )
    text = ["--stream.context_bytes=16", "--stream.span_bytes=64", "--dataset.path", NAME]
    result = run("logitnet", "compare", "--json", *text, "models.py:Uniform", "models.py:Same", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"commit {COMMIT[:12]}, public" in result.stderr
    sources = json.loads(result.stdout)["terms"]["pools"][""]["sources"]
    assert sources == [{"name": NAME, "commit": COMMIT, "public": True}]
    tales.files["test.jsonl"] = b'{"question": "Sky?", "choices": ["red", "blue"], "answer": "B"}'
    models, quiz = ["models.py:Uniform", "models.py:Same"], f"{NAME}/test.jsonl"
    result = run("logitnet", "compare", "--json", "--mcq", quiz, *models, cwd=tmp_path)
    assert json.loads(result.stdout)["terms"]["quiz"]["source"] == f"{quiz} (commit {COMMIT[:12]}, public)"
    del tales.files["test.jsonl"]
    flags = ["--neuron.rule=next", "--neuron.synapses=next", "--neuron.max_steps=1", "--dataset.batch_size=1"]
    with Process(tmp_path / "log", "core_server", f"{tmp_path}/models.py:Uniform") as server:
        server.wait_for("ready")
        result = run("core_validator", *flags, *text, f"--report.path={tmp_path}/report.json")
    assert result.returncode == 0, result.stderr
    assert f"{NAME} is public" in result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["step"], report["corpus"]["documents"], report["corpus"]["public"]) == (1, 200, True)
