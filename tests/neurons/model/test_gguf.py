"""GGUF files through llama.cpp, against the same weights in plain transformers."""

import ctypes
import hashlib
import os
import sys

import numpy as np
import psutil
import pytest
import tokenizers
import transformers

from neurons.config.common import Compute
from neurons.engine.scheduler import cache_limit
from neurons.model.loading import load_model
from protocol.errors import InputError
from protocol.synapse import MAX_ROWS
from protocol.vocab.hints import open_tokenizer
from tests.direct import Pair, dense, phrases
from tests.generation import Twins, generated
from tests.gguf_files import bpe_llama, gguf, sentencepiece, write_gguf
from tests.peers import UNSEEN_TEXT
from tests.texts import MULTILINGUAL

llama_cpp = pytest.importorskip("llama_cpp")

from neurons.model.gguf.llama import LlamaModel  # noqa: E402
from neurons.model.gguf.tokenizer import GgufTokenizer  # noqa: E402

NATS = 0.08  # llama.cpp's cache is float16, and these weights are large; a wrong context costs whole nats
TEXTS = [UNSEEN_TEXT[30_000:32_000], MULTILINGUAL, " x =   12\n\n4 </s> <s>\t\x00"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return bpe_llama(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def file(folder, tmp_path_factory):
    return write_gguf(folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="module")
def served(folder, file):
    pair = Pair(file, "auto")
    pair.plain = Pair(folder).plain
    return pair


def load(name, **settings):
    return load_model(str(name), Compute(**settings))


def vocabulary_of(path):
    return GgufTokenizer(path.name, path, LlamaModel(path, vocab_only=True))


def losses(model):
    return model.token_losses([[70]], [list(range(71, 120))])[0]


def test_ragged_rows_that_end_at_different_times_score_as_in_transformers(served):
    contexts = [
        UNSEEN_TEXT[at : at + size] for at, size in [(0, 5), (99, 700), (900, 60), (1_500, 300), (7, 9)]
    ]
    spans = [UNSEEN_TEXT[2_000 : 2_000 + size] for size in (3, 40, 12, 70, 55)]
    served.assert_exact(contexts, spans, NATS)


@pytest.mark.slow
def test_a_stream_that_outgrows_its_cache_scores_as_in_transformers(served):
    spans = [UNSEEN_TEXT[:20], UNSEEN_TEXT[3_000:4_000], UNSEEN_TEXT[5_000:5_900]]
    assert 300 < len(served.tokenizer.encode(spans[1])) < 590
    served.assert_exact(["One", "Two rows", "And a third"], spans, NATS)


@pytest.mark.slow
def test_a_stream_of_the_most_rows_scores_as_in_transformers(served):
    contexts = [UNSEEN_TEXT[at * 9 : at * 9 + 4 + at % 7] for at in range(MAX_ROWS)]
    served.assert_exact(contexts, [" and so on"[: 1 + at % 10] for at in range(MAX_ROWS)], NATS)


def test_a_stream_that_grows_past_a_switch_of_rope_goes_on_as_one_pass_does(folder, tmp_path):
    def add_long_rope(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(256)
        writer.add_tensor("rope_factors_short.weight", np.full(16, 1, np.float32))
        writer.add_tensor("rope_factors_long.weight", np.full(16, 4, np.float32))

    pair = Pair(write_gguf(folder, tmp_path / "long.gguf", change=add_long_rope), "auto")
    contexts, ids = ["One", "Two rows", "And a third"], pair.tokenizer.encode(UNSEEN_TEXT[:2_000])
    targets = [ids[:5], ids[:300], ids[300:600]]
    whole = pair.model.token_losses(list(map(pair.tokenizer.encode, contexts)), targets)
    for streamed, expected in list(zip(pair.streamed(contexts, targets), whole, strict=True))[1:]:
        assert abs(streamed[:100] - expected[:100]).max() > 1  # the two ways do differ
        np.testing.assert_allclose(streamed[260:], expected[260:], atol=NATS)


async def test_it_generates_what_transformers_does(served, folder):
    twins, prompts = Twins(folder), ["The ferry leaves", "a", "One two three " * 9]
    assert await generated(served.model, prompts, 8) == [twins.text(prompt, 8) for prompt in prompts]


def test_rows_longer_than_the_window_and_more_than_a_group_score_as_in_transformers(served, folder):
    ids = served.tokenizer.encode(UNSEEN_TEXT[:4_000])
    contexts, targets = [ids[:3]] * 12, [ids, *(ids[at : 2 * at] for at in range(1, 12))]
    found, expected = (model.token_losses(contexts, targets) for model in (served.model, Pair(folder).model))
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=NATS)


def test_the_other_synapses_answer_as_the_source_does(served, folder):
    found, expected = served.ask("The ferry leaves at 7"), Pair(folder).ask("The ferry leaves at 7")
    np.testing.assert_allclose(dense(found), dense(expected), atol=0.01)
    best = max(phrases(expected), key=phrases(expected).get)
    assert phrases(found)[best] == pytest.approx(phrases(expected)[best], rel=NATS)


def test_it_declares_a_tokenizer_json_that_cuts_as_its_source_does(served, folder):
    source = transformers.AutoTokenizer.from_pretrained(folder)
    declared = tokenizers.Tokenizer.from_buffer(served.tokenizer.vocabulary.tokenizer_json)
    declared.encode_special_tokens = True
    for text in TEXTS:
        expected = source.encode(text, split_special_tokens=True)
        assert declared.encode(text).ids == served.tokenizer.encode(text) == expected
        assert served.tokenizer.decode(expected) == text
    assert (served.tokenizer.bos, served.model.window, served.model.precision) == ([], 600, "F32")
    # Two layers of float16 keys and values, 32 wide, and a few bytes for the position.
    assert 0 <= served.model.cache_bytes_per_token - 2 * 2 * 32 * 2 < 32


def test_the_files_chat_template_makes_prompts_and_scored_text_stays_ordinary(folder, tmp_path):
    template = "{% for turn in messages %}{{ bos_token + turn.content + eos_token }}{% endfor %}"
    path = write_gguf(
        folder, tmp_path / "chat.gguf", change=lambda writer: writer.add_chat_template(template)
    )
    tokenizer = load(path, bos=True).tokenizer
    prompt = tokenizer.render_chat([{"role": "user", "content": "Hello"}])
    assert tokenizer.encode_special(prompt) == [0, *tokenizer.encode("Hello"), 1]
    assert tokenizer.decode(tokenizer.encode(prompt)) == "<s>Hello</s>"
    assert (tokenizer.bos, tokenizer.ends) == ([0], {1})


def llama_tokens(path, text, *, prompt):
    """From llama.cpp's own tokenizer. For a prompt, as its server calls it."""
    model = llama_cpp._internals.LlamaModel(
        path_model=str(path), params=llama_cpp.llama_model_default_params(), verbose=False
    )
    return model.tokenize(text.encode(), add_bos=prompt, special=prompt)


CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
]
TURNS = "{% for turn in messages %}{{ turn.content + eos_token }}{% endfor %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
TEMPLATES = {
    "no BOS": (TURNS, "Be brief.</s>Hello</s>Hi</s>"),
    "a BOS": ("{{ bos_token }}" + TURNS, "Be brief.</s>Hello</s>Hi</s>"),
    "no system message": (NO_SYSTEM + TURNS, "Be brief.\nHello</s>Hi</s>"),
    "a name": ("mistral-v7-tekken", "[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]Hello[/INST]Hi</s>"),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_chat_is_the_tokens_that_llama_cpp_would_read(folder, tmp_path, kind):
    template, text = TEMPLATES[kind]
    path = write_gguf(folder, tmp_path / "a.gguf", sentencepiece(), lambda w: w.add_chat_template(template))
    tokenizer = vocabulary_of(path)
    ids = tokenizer.encode_special(tokenizer.render_chat(CHAT, asks=False))
    assert ids == llama_tokens(path, text, prompt=True) and ids.count(1) == 1 and ids[0] == 1


def test_a_named_template_asks_for_the_next_turn_and_an_unknown_name_is_no_template(folder, tmp_path):
    known, unknown = (
        vocabulary_of(write_gguf(folder, tmp_path / name, change=lambda w, n=name: w.add_chat_template(n)))
        for name in ("chatml", "novel")
    )
    turn = "<|im_start|>user\nHello<|im_end|>\n"
    assert known.render_chat(CHAT[1:2], asks=False) == turn
    assert known.render_chat(CHAT[1:2]) == f"{turn}<|im_start|>assistant\n"
    assert not unknown.has_chat_template


@pytest.mark.slow
def test_added_tokens_are_llama_cpps_in_a_span_and_in_a_prompt_of_any_length(folder, tmp_path, logged):
    control, own = gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED
    # DeepSeek's, GPT-NeoX's, and one that llama.cpp makes a control token whatever the file says.
    respelled = [("<｜User｜>", control), ("  ", own), ("   ", own), ("<|im_end|>", own)]
    path = write_gguf(folder, tmp_path / "a.gguf", respelled=respelled)
    tokenizer, text = vocabulary_of(path), "<｜User｜>if a:\n   b  = 1<|im_end|>"
    declared = open_tokenizer(tokenizer.vocabulary.tokenizer_json)
    for span in [text, *TEXTS]:
        assert declared.encode(span).ids == tokenizer.encode(span) == llama_tokens(path, span, prompt=False)
    assert tokenizer.decode(tokenizer.encode(text)) == text and not logged
    for prompt in (text, text * 400):
        assert tokenizer.encode_special(prompt) == llama_tokens(path, prompt, prompt=True)
    assert {396, 397, 398, 399} <= set(tokenizer.encode_special(text))


@pytest.mark.slow
def test_one_long_word_does_not_overflow_llama_cpps_stack(folder, tmp_path, monkeypatch):
    path = write_gguf(folder, tmp_path / "a.gguf", change=lambda writer: writer.add_tokenizer_pre("falcon"))
    word, tokenizers = "." * 200_000, [vocabulary_of(path)]
    monkeypatch.setattr("transformers.integrations.gguf.gguf_tokenizer_mapping.GGUF_TOKENIZER_TYPES", {})
    for tokenizer in [*tokenizers, vocabulary_of(path)]:
        assert tokenizer.decode(tokenizer.encode_special(word)) == word


def test_a_sentencepiece_vocabulary_cuts_as_sentencepiece_does(folder, tmp_path, logged):
    pieces = sentencepiece()
    tokenizer = load(write_gguf(folder, tmp_path / "spm.gguf", pieces)).tokenizer
    assert tokenizer.bos == [pieces.bos_id()] and tokenizer.vocabulary.tokenizer_json and not logged
    assert [tokenizer.encode(text) for text in TEXTS] == [pieces.encode(text) for text in TEXTS]


def test_with_no_tokenizer_json_it_warns_and_survives_text_that_it_cannot_spell(
    folder, tmp_path, logged, monkeypatch
):
    monkeypatch.setattr("transformers.integrations.gguf.gguf_tokenizer_mapping.GGUF_TOKENIZER_TYPES", {})
    pieces = sentencepiece(byte_fallback=False)
    tokenizer = load(write_gguf(folder, tmp_path / "spm.gguf", pieces)).tokenizer
    assert not tokenizer.vocabulary.tokenizer_json and "longest match" in logged[0]
    assert tokenizer.encode("the 渡船 river") == pieces.encode("the  river")


def test_a_quantised_file_stays_quantised_and_close(served, file, tmp_path):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, 1
    blob = tmp_path / "sha256-1f0c"  # as Ollama names its files
    assert not llama_cpp.llama_model_quantize(bytes(file), bytes(blob), ctypes.byref(params))
    model = load(blob)
    assert (model.precision, model.fingerprint) == ("Q8_0", hashlib.sha256(blob.read_bytes()).hexdigest())
    assert 0 < abs(losses(model) - losses(served.model)).mean() < 0.1


def test_a_split_file_loads_from_any_part_here_or_on_the_hub(served, folder, tmp_path, hub):
    (parts := tmp_path / "repository" / "F32").mkdir(parents=True)
    write_gguf(folder, parts / "tiny.gguf", split_max_tensors=12)
    commit = hub.push("lab/tiny", parts.parent, "v1")
    fetched = load("lab/tiny/F32/tiny-00001-of-00002.gguf@v1")
    assert fetched.commit == fetched.fingerprint == commit
    for model in (fetched, load(parts / "tiny-00002-of-00002.gguf")):
        assert (losses(model) == losses(served.model)).all()

    with pytest.raises(InputError, match=r"has no q4\.gguf.*as in lab/tiny/F32/tiny-00001-of-00002\.gguf"):
        load("lab/tiny/q4.gguf@v1")
    (parts / "tiny-00002-of-00002.gguf").unlink()
    with pytest.raises(InputError, match=r"tiny-00002-of-00002\.gguf is missing"):
        load(parts / "tiny-00001-of-00002.gguf")


DAMAGE = {
    "not within the file bounds": lambda data: data[:-1_000],
    "invalid magic": lambda data: b"<html>Not found</html>",
    "unknown model architecture": lambda data: data.replace(b"llama", b"novel", 1),
    "invalid data": lambda data: data[:-64] + b"\xff" * 64,
    "GGML_ASSERT": lambda data: data.replace(b"\1\0\0\0\0\0\0\0A", b"\1\0\0\0\0\0\0\0B", 1),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_is_one_line_even_where_llama_cpp_aborts(file, tmp_path, capfd, cause):
    (tmp_path / "bad.gguf").write_bytes(DAMAGE[cause](file.read_bytes()))
    with pytest.raises(InputError, match=rf"bad\.gguf is damaged.*{cause}") as caught:
        load(tmp_path / "bad.gguf")
    assert "\n" not in str(caught.value) and capfd.readouterr() == ("", "")


def test_a_model_that_sees_later_tokens_is_refused(folder, tmp_path):
    path = write_gguf(folder, tmp_path / "a.gguf", change=lambda writer: writer.add_causal_attention(False))
    with pytest.raises(InputError, match="not causal"):
        load(path)


def test_a_missing_file_extra_or_gpu_is_named(file, monkeypatch):
    with pytest.raises(InputError, match=r"absent\.gguf does not exist"):
        load(os.path.relpath(file.with_name("absent.gguf")))
    monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: False)
    with pytest.raises(InputError, match="finds no GPU"):
        load(file, device="cuda")
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(InputError, match=r"\./run install gguf"):
        load(file)


def test_a_gpu_build_is_given_no_device_for_the_cpu_and_otherwise_a_budget_from_its_memory(file, monkeypatch):
    given, load_from_file = [], llama_cpp.llama_model_load_from_file
    monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: True)
    monkeypatch.setattr("neurons.model.gguf.llama._GPU_KINDS", (0,))  # ggml's CPU stands in
    monkeypatch.setattr(
        llama_cpp,
        "llama_model_load_from_file",
        lambda *args: (given.append(args[1]), load_from_file(*args))[1],
    )
    assert load(file, device="cpu").gpu_bytes is None
    assert ctypes.c_void_p.from_address(given[0].devices).value is None  # a list that ends at once
    assert cache_limit(load(file)) == pytest.approx(0.7 * psutil.virtual_memory().total, rel=0.01)
    assert given[1].devices is None and given[1].n_gpu_layers
