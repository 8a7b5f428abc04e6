import contextlib
import json
import signal
from dataclasses import replace

import pytest
from tokenizers import SentencePieceBPETokenizer, Tokenizer, models, pre_tokenizers

from neurons.commands.data import Inspect, Prepare
from neurons.config.dataset import Dataset, ValidatorDataset
from neurons.corpus import tokens
from neurons.corpus.corpus import open_corpus
from neurons.corpus.examples import Examples
from neurons.corpus.formats import mds_writer
from neurons.corpus.formats.mds import read_mds
from neurons.corpus.watcher import CorpusWatcher
from neurons.sampling import survey
from neurons.sampling.filling import RowRequest
from neurons.sampling.supply import OutOfText, TextSupply
from protocol.errors import InputError
from tests.chats import conversations, write_chats
from tests.neurons.corpus.samples import logged, numbered, texts, write_text
from tests.support import PYTHIA, Process, run, shared, wait_for


@pytest.fixture
def data(capsys):
    def data(command, *args):
        command.parse([*map(str, args), "--json"]).run()
        return json.loads(capsys.readouterr().out)

    return data


@pytest.fixture
def expected():
    return json.loads(shared("data/mds/expected.json").read_text())


def test_inspect_counts_documents_bytes_tokens_and_what_it_skipped(data, expected):
    report = data(Inspect, shared("data/mds/short_docs"), "--dataset.tokenizer=gpt2")
    assert (report["documents"], report["skipped"]) == (45, 5)
    assert report["tokens"] == sum(map(len, expected["short_documents"]))
    report, sizes = data(Inspect, shared("data/mds/text")), [len(text.encode()) for text in expected["texts"]]
    assert report["bytes"] == sum(sizes)
    assert (report["document_bytes"]["min"], report["document_bytes"]["max"]) == (min(sizes), max(sizes))


def test_inspect_says_why_things_were_skipped(tmp_path):
    write_text(tmp_path / "corpus/a.txt", ["Some words", "the"])
    write_text(tmp_path / "corpus/b.odt", [])
    output = run("logitnet", "data", "inspect", tmp_path / "corpus").stdout
    assert f"1 document under two tokens, first at {tmp_path}/corpus/a.txt, line 3" in output
    assert "b.odt: not named as a known format" in output


@pytest.mark.parametrize(
    ("name", "synapses"), [("shakespeare", "all"), ("multilingual", "stream"), ("prose", "next")]
)
def test_inspect_foretells_how_many_steps_the_text_lasts(data, tmp_path, name, synapses):
    path = write_text(tmp_path / "a.txt", [shared(f"data/{name}.txt").read_text()[:150_000]])
    flags = [
        "--nucleus.topk",
        2,
        "--stream.context_bytes",
        100,
        "--stream.span_bytes",
        200,
        "--stream.rows",
        16,
    ]
    flags += ["--neuron.synapses", synapses, "--neuron.rule", "next" if synapses == "next" else "stream"]
    order = RowRequest(16 * (synapses != "stream"), 72, 32 * (synapses != "next"), 100, 200)
    steps = 0
    supply = TextSupply(ValidatorDataset(path=[path], seed=0), tmp_path, None, reuse=False)
    with contextlib.closing(supply), contextlib.suppress(OutOfText):
        while supply.draw(order):
            steps += 1
    assert data(Inspect, path, *flags)["steps"] == pytest.approx(steps, rel=0.15)


def test_the_tokens_of_a_large_corpus_are_estimated_and_marked_so(data, monkeypatch):
    exact = data(Inspect, shared("data/shakespeare.txt"))
    monkeypatch.setattr(survey, "EXACT_BYTES", 1_000)
    monkeypatch.setattr(survey, "SAMPLE_CHARS", 40_000)
    estimate = data(Inspect, shared("data/shakespeare.txt"))
    assert exact["tokens_exact"] and not estimate["tokens_exact"]
    assert estimate["tokens"] == pytest.approx(exact["tokens"], rel=0.03)


@pytest.mark.parametrize("encoding", ["uint16", "uint32", "int32", "int64"])
def test_prepare_writes_the_samples_that_the_real_writer_does(data, tmp_path, encoding):
    flags = [] if encoding == "uint32" else ["--encoding", encoding]
    data(Prepare, shared("data/mds/text"), tmp_path / "out", *flags)
    folders = (tmp_path / "out", shared(f"data/mds/tokens_{encoding}"))
    for name in ("index.json", "shard.00000.mds"):
        ours, theirs = ((folder / name).read_bytes() for folder in folders)
        assert ours == theirs


@pytest.mark.parametrize("name", ["short_docs", "finetune_turns", "finetune_prompt_response"])
def test_prepare_keeps_indices_and_prompts_across_shards(data, tmp_path, monkeypatch, name):
    monkeypatch.setattr(mds_writer, "SHARD_BYTES", 4096)
    source, out = shared(f"data/mds/{name}"), tmp_path / "out"
    assert data(Prepare, source, out, "--dataset.tokenizer=gpt2")["shards"] > 3
    assert max(shard.stat().st_size for shard in out.glob("*.mds")) <= 4096
    assert list(open_corpus(Dataset(path=[out]))) == list(
        open_corpus(Dataset(path=[source], tokenizer="gpt2"))
    )


def test_the_recorded_tokenizer_decodes_the_shards(data, tmp_path):
    from transformers import AutoTokenizer

    documents, out = ["naïve 地球 🙂    indented", "The capital of France"], tmp_path / "out"
    data(Prepare, write_text(tmp_path / "a.txt", documents), out, "--dataset.tokenizer", PYTHIA)
    ids = [record.fields["tokens"].tolist() for record in read_mds(out)]
    assert ids == AutoTokenizer.from_pretrained(PYTHIA)(documents, add_special_tokens=False).input_ids
    assert texts(out) == texts(out, tokenizer="gpt2") == documents
    assert data(Inspect, out)["tokens"] == sum(map(len, ids))
    (out / "logitnet.json").unlink()
    assert texts(out, tokenizer=PYTHIA) == documents


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
def test_a_long_document_is_tokenised_in_pieces_with_the_ids_of_the_whole(monkeypatch, kind):
    text, codec, sizes = (
        shared("data/multilingual.txt").read_text()[::3][:40_000],
        tokens.load_codec(None),
        [],
    )
    tokenizer = SentencePieceBPETokenizer()  # it puts a space before every text
    tokenizer.train_from_iterator([text], vocab_size=1_500, show_progress=False)
    whole = codec.encode_whole if kind == "byte level" else lambda text: tokenizer.encode(text).ids
    monkeypatch.setattr(tokens, "PIECE_CHARS", 500)
    codec = replace(codec, encode_whole=lambda text: sizes.append(len(text)) or whole(text))
    assert codec.encode(text) == whole(text)
    assert max(sizes) < 2_000


def test_uint16_is_refused_for_a_vocabulary_that_does_not_fit(data, tmp_path):
    from transformers import PreTrainedTokenizerFast

    pieces = [*pre_tokenizers.ByteLevel.alphabet(), *(f"w{number}" for number in range(65_537 - 256))]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "wide")
    args = [
        write_text(tmp_path / "a.txt", ["Some words"]),
        tmp_path / "out",
        "--dataset.tokenizer",
        tmp_path / "wide",
    ]
    with pytest.raises(InputError, match=r"uint16 holds 65,536 ids.*has 65,537"):
        data(Prepare, *args, "--encoding", "uint16")
    assert not (tmp_path / "out").exists()


def test_prepare_overwrites_nothing_and_leaves_nothing_after_a_fault(data, tmp_path):
    first, second = (write_text(tmp_path / name, ["Some words"]) for name in ("a.txt", "b.jsonl"))
    for out in (second, tmp_path):
        with pytest.raises(InputError, match="already exists"):
            data(Prepare, first, out)
    with pytest.raises(InputError, match=r"b\.jsonl, line 1"):
        data(Prepare, first, second, tmp_path / "out")
    assert sorted(tmp_path.iterdir()) == [first, second]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_prepare_leaves_no_corpus_and_can_be_run_again(data, tmp_path, stop):
    source, out = write_text(tmp_path / "a.txt", numbered("a", 1, 500) * 5_000), tmp_path / "out"
    with Process(tmp_path / "log", "logitnet", "data", "prepare", source, out) as process:
        wait_for(lambda: any(out.glob(".*")))
        with pytest.raises(InputError, match="another run"):
            data(Prepare, source, out)
        process.popen.send_signal(stop)
        assert process.popen.wait() != 0
    if stop == signal.SIGKILL:
        (out / "shard.00007.mds").write_bytes(b"as if it had got further")
    with pytest.raises(InputError, match=r"no usable text|found no file"):
        texts(out)
    data(Prepare, write_text(source, ["Some words"]), out)
    assert sorted(path.name for path in out.iterdir()) == ["index.json", "logitnet.json", "shard.00000.mds"]


def test_inspect_and_a_run_say_what_was_read(data, tmp_path, capsys):
    chats = [[("user", "Is anybody there?")], [("user", "Hello?"), ("assistant", "Good day.")]]
    records = [{"messages": [{"role": role, "content": said} for role, said in chat]} for chat in chats]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    report = data(Inspect, path)
    assert (report["fields"], report["begins"]) == (["messages"], "Is anybody there?")
    assert (report["conversations"], report["unanswered_conversations"]) == (2, 1)
    assert report["origins"] == [{"name": str(path), "commit": None, "public": False}]
    Inspect.parse([str(path)]).run()
    assert "2 conversations, of which 1 with no assistant's turn" in capsys.readouterr().out
    for run_on in (Examples, CorpusWatcher):
        with logged() as lines:
            run_on(Dataset(path=[path]))
        assert lines == [f"Files: {path}", "Fields: messages", "Begins: Is anybody there?"]


def test_inspect_counts_one_row_for_a_conversation_however_long_it_is(data, tmp_path):
    path = write_chats(tmp_path / "chats.jsonl", conversations(64, turns=[20]))
    flags = ["--neuron.synapses", "stream", "--stream.rows", 16, "--stream.span_bytes", 200]
    assert data(Inspect, path, *flags)["steps_by_peers"]["1"] == 64 // 16
    assert data(Inspect, path, *flags, "--dataset.as_text")["steps_by_peers"]["1"] > 16
