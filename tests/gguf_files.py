"""Tiny Llama models as transformers folders, and as GGUF files written from those."""

import io
import json
import textwrap
from pathlib import Path

import pytest

from tests import tiny
from tests.peers import UNSEEN_TEXT

gguf = pytest.importorskip("gguf")

SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_key_value_heads": 1, "max_position_embeddings": 600}
LINES = [*textwrap.wrap(UNSEEN_TEXT[:20_000]), *["a    12 b   3\n\n4"] * 200]


def bpe_llama(folder, **settings):
    """Byte-level BPE that sets digits apart first, as SmolLM does. It adds no BOS."""
    import tokenizers
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(LINES, trainer)
    hf = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    return tiny.tiny_model(folder, "llama", hf, **SHAPE | settings)


def sentencepiece(byte_fallback=True):
    """A SentencePiece BPE model, trained as Llama 2's was."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=byte_fallback,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_gguf(folder, path, pieces=None, change=None, respelled=(), **options):
    """The folder's weights in float32, with its tokenizer or with the SentencePiece model `pieces`.

    `change` is called on the writer. `options` are the writer's. `respelled` has pairs of a text and a type,
    which take the places of the last tokens of a BPE vocabulary.
    """
    from safetensors.numpy import load_file

    config = json.loads(Path(folder, "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if pieces:
        _add_sentencepiece(writer, pieces)
    else:
        _add_bpe(writer, json.loads(Path(folder, "tokenizer.json").read_text())["model"], respelled)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(Path(folder, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            halves = weight.reshape(-1, 2, config["head_dim"] // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_bpe(writer, model, respelled):
    tokens = sorted(model["vocab"], key=model["vocab"].get)[: len(model["vocab"]) - len(respelled)]
    types = [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (len(tokens) - 2)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*tokens, *(text for text, _ in respelled)])
    writer.add_token_types([*types, *(kind for _, kind in respelled)])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"] if "".join(pair) in tokens])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(False)


def _add_sentencepiece(writer, pieces):
    types = gguf.TokenType
    tests = {types.UNKNOWN: pieces.is_unknown, types.CONTROL: pieces.is_control, types.BYTE: pieces.is_byte}
    ids = range(len(pieces))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([pieces.id_to_piece(token) for token in ids])
    writer.add_token_scores([pieces.get_score(token) for token in ids])
    writer.add_token_types([next((kind for kind in tests if tests[kind](at)), types.NORMAL) for at in ids])
