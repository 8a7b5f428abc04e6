"""TextCausalLM and TextCausalLMNext, against plain transformers."""

import asyncio
import re
from collections import Counter

import numpy as np
import pytest
import torch
from loguru import logger

from protocol.errors import FailureKind, QueryError
from protocol.synapse import STANDARD_VOCAB_SIZE
from protocol.vocab.standard import standard_vocabulary
from tests import tiny
from tests.direct import FAMILIES, Pair, byte_model, dense, edit_weights, pair, phrases, standard
from tests.network import model_service
from tests.support import PYTHIA, SMOLLM2

EOS = STANDARD_VOCAB_SIZE - 1
FRANCE = "The capital of France is"
PROSE = "The keeper rowed out on Thursday, photographed the lighthouse, and was home again before the storm."
MIXED = "naïve 地球 🙂 and so on"


def logged_losses(served, text):
    lines = []
    sink = logger.add(lines.append)
    reply = served.ask(text, lm_topk=4_096)
    logger.remove(sink)
    return reply, *map(float, re.search(r"native loss (\S+), translated loss (\S+)", "".join(lines)).groups())


def test_the_standard_vocabulary_gets_the_models_own_likeliest_tokens():
    served, row = pair("gpt2"), standard(PROSE)
    reply, expected = served.ask([row], 100, 20), np.exp(served.direct(row))
    tokens = reply.lm.tokens[0].astype(int)
    assert (np.sort(tokens) == np.sort(np.argsort(expected)[:, -20:])).all()
    np.testing.assert_allclose(reply.lm.probabilities[0], np.take_along_axis(expected, tokens, 1), rtol=1e-4)
    assert set(reply.next.tokens) == set(np.argsort(expected[-1])[-100:])
    np.testing.assert_allclose(reply.next.probabilities[0], expected[-1, reply.next.tokens], rtol=1e-4)


@pytest.mark.parametrize("name", ["opt", "sentencepiece", PYTHIA, SMOLLM2])
@pytest.mark.slow
def test_next_phrases_are_the_bytes_of_the_models_own_tokens(name):
    served = pair(name)
    ids = served.tokenizer.bos + served.tokenizer.hf.encode(FRANCE, add_special_tokens=False)
    expected = Counter()
    for data, probability in zip(served.tokenizer.tokens, np.exp(served.direct(ids)[-1]), strict=True):
        expected[data] += probability
    del expected[b""]
    found = phrases(served.ask(FRANCE, 4_096, 0))
    for data, probability in expected.most_common(50):
        assert found[data] == pytest.approx(probability, rel=5e-3)


@pytest.mark.parametrize("name", [PYTHIA, SMOLLM2])
def test_a_real_models_native_loss_is_logged_and_survives_translation(name):
    served = pair(name)
    reply, native, translated = logged_losses(served, PROSE)
    ids, row = served.tokenizer.hf.encode(PROSE), standard(PROSE)
    assert native == pytest.approx(served.direct_losses(ids[:1], ids[1:]).mean(), abs=2e-3)
    listed = dense(reply)[:-1]
    truth = listed[range(len(listed)), row[1:]] + (1 - listed.sum(1)).clip(0) / STANDARD_VOCAB_SIZE
    assert translated == pytest.approx(-np.log(truth).mean(), abs=2e-3)
    assert translated * (len(row) - 1) == pytest.approx(native * (len(ids) - 1), rel=0.1)


def test_a_position_inside_a_server_token_is_conditioned_on_the_bytes_since():
    served, encode = pair(PYTHIA), standard_vocabulary().encode_bytes
    context, word = served.tokenizer.encode("He took the"), b" photograph"
    assert served.tokenizer.encode("He took the photograph") == [
        *context,
        served.tokenizer.tokens.index(word),
    ]
    row = [*standard("He took the"), *standard(" photo"), *standard("graph")]
    at_boundary, inside = np.zeros((2, STANDARD_VOCAB_SIZE))
    for data, probability in zip(served.tokenizer.tokens, np.exp(served.direct(context)[-1]), strict=True):
        if data:
            at_boundary[encode(data)[0]] += probability
        if data.startswith(b" photo") and data != b" photo":
            inside[encode(data[6:])[0]] += probability
    found = dense(served.ask([row], 0, STANDARD_VOCAB_SIZE))
    np.testing.assert_allclose(found[2, :EOS], at_boundary[:EOS], rtol=5e-3, atol=1e-7)
    np.testing.assert_allclose(found[3], inside / inside.sum(), rtol=5e-3, atol=1e-7)


@pytest.mark.parametrize("name", [*FAMILIES, PYTHIA])
def test_no_position_depends_on_the_words_that_follow(name):
    head = standard("Thermodynamically, the naïve lighthouse keeper's 地球 is")
    rows = [head + standard(tail)[:3] for tail in (" not at all", " Paris, France", "\n\nZebras 🙂")]
    reply = pair(name).ask(rows, 0, STANDARD_VOCAB_SIZE)
    first, *others = (dense(reply, row) for row in range(len(rows)))
    for other in others:
        np.testing.assert_allclose(other[: len(head)], first[: len(head)], rtol=5e-3, atol=1e-6)
        assert not np.allclose(other[-1], first[-1], rtol=5e-3, atol=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_one_pass_answers_both_synapses_as_each_is_answered_alone(name):
    served, passes = pair(name), []
    with served.model.runner.model.register_forward_hook(lambda *_: passes.append(1)):
        both = served.ask(FRANCE)
    assert len(passes) == 1
    assert phrases(both) == pytest.approx(phrases(served.ask(FRANCE, lm_topk=0)), rel=1e-4)
    np.testing.assert_array_equal(dense(both), dense(served.ask(FRANCE, next_topk=0)))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_large_batch_runs_in_slices_and_keeps_its_rows_apart(name):
    served, tokens = pair(name), standard((PROSE + MIXED) * 3)
    rows = [tokens[start : start + 30] for start in range(20)]
    reply = served.ask(rows, 8, 8)
    for row in (0, 9, 19):
        alone = served.ask([rows[row]], 8, 8)
        assert phrases(reply, row) == pytest.approx(phrases(alone), rel=1e-3)
        found, expected = np.sort(reply.lm.probabilities[row]), np.sort(alone.lm.probabilities[0])
        np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_a_one_token_row_and_a_real_eos_need_no_pad_token():
    served = pair("gpt2")
    assert served.tokenizer.hf.pad_token is None and served.tokenizer.bos == []
    for row in ([464], [EOS], [0], [464, EOS, 3139, 0, 318]):
        found = dense(served.ask([row], 1, STANDARD_VOCAB_SIZE))
        np.testing.assert_allclose(found, np.exp(served.direct(row)), rtol=1e-3)


def test_the_standard_eos_becomes_the_servers_own_and_back():
    served = pair("opt")
    eos, row = served.tokenizer.eos, [464, EOS, 3139]
    expected = np.exp(served.direct([*served.tokenizer.bos, 464, eos, 3139]))[1:]
    found = dense(served.ask([row], 0, STANDARD_VOCAB_SIZE))
    np.testing.assert_allclose(found, expected[:, [*range(EOS), eos]], rtol=1e-3)


def test_a_sentencepiece_phrase_keeps_its_space():
    served = pair("sentencepiece")
    expected = np.exp(served.direct(served.tokenizer.encode(FRANCE))[-1])
    ids = served.tokenizer.hf.get_vocab()
    found = phrases(served.ask(FRANCE, STANDARD_VOCAB_SIZE, 0))
    assert found[b" Paris"] == pytest.approx(expected[ids["▁Paris"]], rel=1e-3)
    assert found[b" the"] == pytest.approx(expected[ids["▁the"]], rel=1e-3)
    assert found[b"the"] == pytest.approx(expected[ids["the"]], rel=1e-3)
    assert b"Paris" not in found


def test_a_tokenizer_that_marks_word_ends_gives_the_space_to_the_next_word():
    served = pair("biogpt")
    ids = served.tokenizer.hf.get_vocab()
    expected = np.exp(served.direct(served.tokenizer.hf.encode(FRANCE))[-1])
    found = phrases(served.ask(FRANCE, STANDARD_VOCAB_SIZE, 0))
    assert found[b" Paris"] == pytest.approx(expected[ids["Paris</w>"]], rel=1e-3)
    assert found[b"."] == pytest.approx(expected[[ids["."], ids[".</w>"]]].sum(), rel=1e-3)


@pytest.mark.slow
def test_a_spare_row_of_the_output_layer_is_never_listed(tmp_path):
    def favour_a_spare_row(weights):
        weights["model.decoder.final_layer_norm.bias"][0] = 10
        weights["model.decoder.embed_tokens.weight"][-1, 0] = 50

    served = Pair(edit_weights(tiny.tiny_opt(tmp_path), favour_a_spare_row))
    ids = served.tokenizer.hf.encode(FRANCE)
    assert served.plain(torch.tensor([ids])).logits[0, -1].argmax() >= len(served.tokenizer.tokens)
    reply = served.ask(FRANCE, STANDARD_VOCAB_SIZE, STANDARD_VOCAB_SIZE)
    assert reply.next.lengths.min() >= 1
    assert 0.99 < reply.next.probabilities.sum() <= 1 + 1e-5
    np.testing.assert_allclose(dense(reply)[-1, :EOS], np.exp(served.direct(ids)[-1, :EOS]), rtol=1e-3)


@pytest.mark.parametrize("name", [*FAMILIES, PYTHIA])
def test_text_cut_inside_a_character_is_answered_at_every_boundary(name):
    served, row = pair(name), standard(MIXED)
    for end in range(1, len(row)):
        reply = served.ask([row[:end]])
        assert reply.next.probabilities.sum() > 0 and reply.lm.probabilities.shape == (1, end, 64)


@pytest.mark.parametrize("name", [PYTHIA, SMOLLM2])
def test_part_of_a_character_is_continued_and_never_replaced(name):
    served, row = pair(name), standard("Earth 地球, Earth 地球, Earth 地球")
    cut = standard_vocabulary().decode(row[:-1])
    assert b"".join(served.tokenizer.tokens[token] for token in served.tokenizer.encode_bytes(cut)) == cut
    found = phrases(served.ask([row[:-1]]))
    assert 0x80 <= max(found, key=found.get)[0] < 0xC0


@pytest.mark.parametrize(
    ("name", "awkward"), [(PYTHIA, "Cafe\u0301 e\u0301te\u0301 A\u030a"), (SMOLLM2, "a\x04b\x06\x13\x14c")]
)
def test_rows_stay_aligned_after_text_that_the_tokenizer_changes(name, awkward):
    served, tail = pair(name), ". The days are Monday, Tuesday, Wednesday, Thursday"
    assert served.tokenizer.decode(served.tokenizer.encode(awkward)) != awkward
    row = standard(awkward + tail)
    found = dense(served.ask([row]))
    expected = np.exp(-served.direct_losses((ids := served.tokenizer.encode(awkward + tail))[:-3], ids[-3:]))
    np.testing.assert_allclose(found[range(-4, -1), row[-3:]], expected, rtol=0.02)


@pytest.mark.parametrize("length", [63, 64, 65, 200])
def test_a_row_over_the_window_loses_its_oldest_tokens(length):
    served, row = pair("gpt2", max_position_embeddings=64), standard(PROSE * 12)[:length]
    expected = np.exp(served.direct(row[-64:])[-1])
    for lm_topk in (0, 8):
        reply = served.ask([row], 8, lm_topk)
        np.testing.assert_allclose(reply.next.probabilities[0], expected[reply.next.tokens], rtol=1e-3)
    assert (reply.lm.probabilities > 0).all()


def test_a_row_that_overflows_only_in_the_servers_tokens_loses_its_oldest_too(tmp_path):
    served = Pair(byte_model(tmp_path, max_position_embeddings=64))
    assert len(standard(PROSE)) < 64 < len(PROSE)
    expected = np.exp(served.direct(served.tokenizer.encode(PROSE)[-64:])[-1])
    found = phrases(served.ask(PROSE, 400, 8))
    assert found[b"e"] == pytest.approx(expected[served.tokenizer.encode("e")[0]], rel=1e-3)


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_broken_weight_is_a_named_error(tmp_path, precision, value):
    def spoil(weights):
        weights["transformer.h.0.mlp.c_fc.weight"][-1, -1] = value

    # The whole model goes first, so that the broken one finds its choices cached.
    Pair(byte_model(tmp_path / "whole"), precision).ask(FRANCE)
    served = Pair(edit_weights(byte_model(tmp_path / "broken"), spoil), precision)
    with model_service(served.model) as service:
        for work in (lambda: served.ask(FRANCE), lambda: asyncio.run(service.stream([FRANCE], 0).start())):
            with pytest.raises(QueryError, match="NaN") as caught:
                work()
            assert caught.value.kind is FailureKind.NAN
    assert service.scheduler.cached_bytes == 0
