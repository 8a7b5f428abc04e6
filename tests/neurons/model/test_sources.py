"""Revisions on the hub, and folders that hold more, or other, than plain weights."""

import base64
import hashlib
import json

import numpy as np
import pytest
import torch
import transformers

from neurons.commands.core_server import declared_name, key_name
from neurons.config.common import Compute
from neurons.model.loading import load_model
from neurons.model.transformers.checkpoint import read_tokenizer
from protocol.errors import InputError
from tests.direct import byte_model, edit_weights


def losses(name):
    return load_model(str(name), Compute()).token_losses([[70]], [list(range(71, 90))])[0]


def test_each_revision_gives_its_own_weights_and_commit(hub, tmp_path):
    new, old = byte_model(tmp_path / "new"), byte_model(tmp_path / "old", seed=1)
    main, tagged = hub.push("lab/model", new), hub.push("lab/model", old, "refs/pr/1")
    cases = [("", new, main), ("@refs/pr/1", old, tagged), (f"@{tagged}", old, tagged)]
    for revision, folder, _ in cases:
        assert (losses(f"lab/model{revision}") == losses(folder)).all()
    hub.requests.clear()
    for revision, _, commit in cases:
        model = load_model(f"lab/model{revision}", Compute())
        assert model.commit == model.fingerprint == commit
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lab/model@v9", "lab/model has no revision v9"),
        ("lab/model@", "names no revision"),
        ("lab/nothing@v9", "neither a folder nor a model on the hub"),
        ("lab/quantised", r"no config\.json.*as in lab/quantised/q4\.gguf"),
        ("lab/configured", r"no weights that transformers reads.*as in lab/configured/q4\.gguf"),
        ("quantised", r"no config\.json.*as in quantised/q4\.gguf"),
        ("model@v1", "only a model on the hub has revisions"),
    ],
)
def test_a_revision_or_a_repository_that_will_not_do_is_named(hub, tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    transformers.GPT2Config().save_pretrained("configured")
    for folder in map(tmp_path.joinpath, ["model", "quantised", "configured"]):
        folder.mkdir(exist_ok=True)
        (folder / "q4.gguf").touch()
        hub.push(f"lab/{folder.name}", folder)
    with pytest.raises(InputError, match=cause):
        load_model(name, Compute())


def test_a_link_is_answered_with_the_way_to_name_a_model():
    with pytest.raises(InputError, match=r"is a link.*OWNER/NAME/FILE\.gguf"):
        load_model("http://127.0.0.1/lab/tiny/resolve/main/tiny.gguf", Compute())


def test_a_server_declares_no_path_and_has_a_key_for_each_model(tmp_path):
    for file in ("a.gguf", "b.py"):
        (tmp_path / file).touch()
    local = [f"{tmp_path}/{name}" for name in ("a.gguf", "b.py:One", "b.py:ONE")]
    assert list(map(declared_name, local)) == ["a.gguf", "b.py:One", "b.py:ONE"]
    long = "lab/" + "x" * 70
    names = [*local, long, f"{long}@v1", f"{long}@v2", f"{long}/q4.gguf", f"{long}/q8.gguf"]
    assert len(set(map(key_name, names))) == len(names)


def test_weights_that_go_unused_are_named(tmp_path, logged):
    losses(folder := byte_model(tmp_path))
    assert not logged
    edit_weights(folder, lambda weights: weights.update({"value_head.weight": torch.ones(2)}))
    (folder / "model-00001-of-00002.safetensors").touch()
    losses(folder)
    assert len(logged) == 2
    assert "model-00001-of-00002.safetensors" in logged[0] and "value_head.weight" in logged[1]


def test_a_sharded_model_gives_no_warning(tmp_path, logged):
    model = transformers.AutoModelForCausalLM.from_pretrained(byte_model(tmp_path / "whole"))
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    assert (losses(tmp_path) == losses(tmp_path / "whole")).all() and not logged


def test_a_local_models_fingerprint_is_the_sha256_of_its_weights(tmp_path):
    def sha256(data):
        return hashlib.sha256(data).hexdigest()

    whole, sharded, predictor = byte_model(tmp_path / "whole"), tmp_path / "sharded", tmp_path / "flat.py"
    transformers.AutoModelForCausalLM.from_pretrained(whole).save_pretrained(sharded, max_shard_size="20KB")
    transformers.ByT5Tokenizer().save_pretrained(sharded)
    predictor.write_text("class Flat:\n    tokens = [b'a']\n    predict = print")
    shards = [sha256(file.read_bytes()) + "\n" for file in sorted(sharded.glob("*.safetensors"))]
    assert len(shards) > 1
    for name, data in {
        whole: (whole / "model.safetensors").read_bytes(),
        sharded: "".join(shards).encode(),
        f"{predictor}:Flat": predictor.read_bytes(),
    }.items():
        assert load_model(str(name), Compute()).fingerprint == sha256(data)


def test_fp8_weights_score_as_their_values(tmp_path):
    shape = {"intermediate_size": 32}
    rounded, stored = (byte_model(tmp_path / name, "llama", **shape) for name in ("rounded", "stored"))

    def quantise(weights, keep):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            small = (weights[name] * 4).to(torch.float8_e4m3fn)
            weights[name] = small if keep else small.float() / 4
            if keep:
                weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in small.shape], 0.25)

    edit_weights(rounded, lambda weights: quantise(weights, keep=False))
    edit_weights(stored, lambda weights: quantise(weights, keep=True))
    config = json.loads((stored / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (stored / "config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(losses(stored), losses(rounded), atol=1e-4)


def test_a_tekken_tokenizer_is_declared_whole(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the"]
    specials = ["<unk>", "<s>", "</s>", "<pad>"]
    tekken = {
        "config": {
            "pattern": r" ?\p{L}+|\s+|.",
            "num_vocab_tokens": len(pieces),
            "default_vocab_size": len(pieces) + len(specials),
            "default_num_special_tokens": len(specials),
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(specials)
        ],
    }
    transformers.MistralConfig().save_pretrained(tmp_path)
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = read_tokenizer(str(tmp_path), False)
    assert tokenizer.tokens == (*[b""] * len(specials), *pieces)
    assert [tokenizer.tokens[token] for token in tokenizer.encode("the theé")][:2] == [b"the", b" the"]
    assert tokenizer.vocabulary.tokenizer_json
