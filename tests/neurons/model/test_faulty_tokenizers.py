"""Tokenizers as people save them: lossy, sampling, with no piece for a space, or with a BOS of their own."""

import json
import math

import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors

from benchmarks.architectures import byte_tokenizer
from neurons.commands.check import Check
from neurons.model.transformers.tokenizer import HubTokenizer
from neurons.scoring.sandbox import SandboxedSegmenter
from protocol.errors import InputError
from protocol.synapse import Vocabulary
from protocol.vocab.segment import LACKING
from tests.learners import logitnet, report, write_records
from tests.network import SMALL
from tests.plain import Direct
from tests.tiny import tiny_model

SPECIAL = ["<unk>", "<s>", "</s>"]
FLOOR = 1e-5  # every charge spreads a millionth of the mass evenly, and plain transformers does not
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def fast(pieces, merges=(), **options):
    """SentencePiece's way with spaces, and a BOS that is declared and not added."""
    vocabulary = {piece: at for at, piece in enumerate([*SPECIAL, *pieces])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, list(merges), unk_token="<unk>", **options))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    names = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def evaluated(folder, tokenizer, text, *flags):
    """What `eval` gives for one document, and the bits of any ids in plain transformers."""
    model = tiny_model(folder / "model", "gpt2", tokenizer)
    found = report(
        "eval", model, "--dataset.path", write_records(folder / "a.jsonl", [{"text": text}]), *flags
    )
    return (
        found,
        lambda pieces: Direct(model).nats(tokenizer.convert_tokens_to_ids(pieces)).sum() / math.log(2),
    )


async def sandboxed(vocabulary, rows):
    segmenter = SandboxedSegmenter(vocabulary)
    pieces = await segmenter.cut([(*row, False) for row in rows])
    await segmenter.rest()
    return pieces


@pytest.mark.parametrize("normalizer", [None, normalizers.Replace("z", ""), normalizers.Replace("z", "a")])
def test_eval_charges_for_text_that_is_unknown_dropped_or_changed(tmp_path, normalizer):
    tokenizer = fast(["▁", "a", "b", "▁a"], [("▁", "a")], fuse_unk=True)
    tokenizer.backend_tokenizer.normalizer = normalizer
    found, bits = evaluated(tmp_path, tokenizer, "ab zzzb a")
    assert found["lacking_bytes"] == 3
    assert found["bpb"] == pytest.approx((bits(["<s>", "▁a", "b", "▁", "b", "▁a"]) + 3 * 24) / 9)


def test_a_document_that_the_tokenizer_drops_whole_costs_24_bits_a_byte(tmp_path):
    tokenizer = fast(["▁", "a"])
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(tokenizers.Regex("."), "")
    assert evaluated(tmp_path, tokenizer, "地球地球")[0]["bpb"] == 24
    out = logitnet("eval", tmp_path / "model", "--dataset.path", tmp_path / "a.jsonl")[1]
    assert out.startswith("24.0000 bits per byte\n") and "24 bits each: 12." in out


async def test_dropout_left_from_training_changes_no_cut():
    hf = fast(["▁", "a", "b", "ab", "▁ab"], [("a", "b"), ("▁", "ab")], dropout=0.5)
    saved, span = hf.backend_tokenizer.to_str().encode(), " ab" * 50
    own = HubTokenizer(hf)
    assert json.loads(saved)["model"]["dropout"] == 0.5
    assert own.encode(span) == [7] * 50
    [pieces] = await sandboxed(Vocabulary(own.tokens, saved), [("a", span)])  # as an older server declares it
    assert [piece.token for piece in pieces] == [7] * 50


async def test_a_space_that_takes_three_byte_tokens_is_scored_as_the_model_writes_it(tmp_path):
    hf = fast([*BYTES, "a", "b"], byte_fallback=True)
    context, span = "ab a", " b    a é"
    expected = hf.encode(context + span)[len(hf.encode(context)) :]
    assert hf.convert_ids_to_tokens(expected[:3]) == ["<0xE2>", "<0x96>", "<0x81>"]
    [pieces] = await sandboxed(HubTokenizer(hf).vocabulary, [(context, span)])
    assert [piece.token for piece in pieces] == expected and LACKING not in expected
    assert sum(piece.length for piece in pieces) == len(span.encode())
    found, bits = evaluated(tmp_path, hf, context)
    assert found["bpb"] == pytest.approx(bits(["<s>", *hf.tokenize(context)]) / len(context), rel=FLOOR)


@pytest.mark.slow
def test_check_gives_such_a_model_the_figure_that_its_weights_give(tmp_path, capsys, monkeypatch):
    hf = fast([*BYTES, "a", "b"], byte_fallback=True)
    model, rows, cut = tiny_model(tmp_path / "model", "gpt2", hf), [], SandboxedSegmenter.cut
    monkeypatch.setattr(
        SandboxedSegmenter, "cut", lambda self, some: rows.extend(row[:2] for row in some) or cut(self, some)
    )
    Check.parse([str(model), *SMALL, f"--stream.reference={model}", "--json"]).run()
    found, direct = json.loads(capsys.readouterr().out), Direct(model)
    nats = sum(
        direct.nats(hf.encode(context + span))[len(hf.encode(context)) - 1 :].sum() for context, span in rows
    )
    size = sum(len(span.encode()) for _, span in rows)
    assert found["bpb"] == pytest.approx(nats / math.log(2) / size, rel=1e-3)


@pytest.mark.parametrize(
    ("template", "flag", "start"),
    [
        ("$A", None, ["<s>"]),
        ("<s> </s> $A </s>", None, ["<s>", "</s>"]),
        ("<s> $A", "false", ["</s>"]),
    ],
)
def test_a_document_begins_as_the_manual_says(tmp_path, template, flag, start):
    hf = fast(["▁", "a", "b"])
    hf.backend_tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    found, bits = evaluated(tmp_path, hf, "a b", *[f"--neuron.bos={flag}"] * bool(flag))
    expected = bits([*start, "▁", "a", "▁", "b"]) - (bits(start) if len(start) > 1 else 0)
    assert found["bpb"] == pytest.approx(expected / 3, rel=FLOOR)


def test_the_flag_puts_a_declared_bos_before_a_prompt_and_needs_one(tmp_path):
    hf = fast(["▁", "a", "b"])
    model = tiny_model(tmp_path / "model", "gpt2", hf)
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "response": " b"}])
    for flags, start in (([], []), (["--neuron.bos"], [1])):
        expected = Direct(model).nats([*start, *hf.encode("a b")])[-2:].mean()
        assert report("eval", model, "--dataset.path", path, *flags)["loss"] == pytest.approx(
            expected, rel=FLOOR
        )
    with pytest.raises(InputError, match="declares no BOS"):
        HubTokenizer(byte_tokenizer()).choose_bos(True)


def test_a_python_back_end_uses_the_ordinary_tokens_that_were_added():
    hf = transformers.ByT5Tokenizer()
    hf.add_tokens(["silently"])
    assert HubTokenizer(hf).encode("a silently") == hf.encode("a silently", add_special_tokens=False)


@pytest.mark.slow
async def test_a_tokenizer_of_gemmas_size_is_run_in_the_sandbox():
    """Longest match would take "abc" whole, but no merge makes it."""
    letters = [chr(code) for code in (*range(97, 123), *range(0x4E00, 0x4E00 + 486))]
    merges = [[left, right] for left in letters for right in letters]
    pieces = [*letters, "abc", *map("".join, merges)]
    model = {"type": "BPE", "vocab": {piece: at for at, piece in enumerate(pieces)}, "merges": merges * 2}
    vocabulary = Vocabulary(
        tuple(map(str.encode, pieces)), json.dumps({"model": model}, ensure_ascii=False).encode()
    )
    [found] = await sandboxed(vocabulary, [("", "abc")])
    assert len(pieces) > 262_144 and [pieces[piece.token] for piece in found] == ["ab", "c"]
