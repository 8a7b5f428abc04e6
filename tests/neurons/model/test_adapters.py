"""Adapters score as they do in peft and plain transformers, or are refused by name."""

import json
import shutil

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers

from benchmarks.architectures import byte_tokenizer
from neurons.config.common import Compute
from neurons.model.loading import load_model
from neurons.model.transformers.loading import load_pretrained
from protocol.errors import InputError
from tests.direct import Pair, byte_model
from tests.generation import CHAT_TEMPLATE
from tests.tiny import SHAPE

TEXT = "An adapter is never silently ignored."
LLAMA = {"intermediate_size": 32, "tie_word_embeddings": True}
LINEAR = {"target_modules": ["q_proj", "v_proj", "down_proj"]}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("base"), "llama", **LLAMA)


def adapt(base, folder, config=None, tokens=None, kind=transformers.AutoModelForCausalLM):
    """Save an adapter with random weights, by peft's defaults, and give peft's own model, unmerged."""
    torch.manual_seed(1)
    model = kind.from_pretrained(base)
    if tokens:
        model.resize_token_embeddings(tokens)
    model = peft.get_peft_model(model, config or peft.LoraConfig(task_type="CAUSAL_LM", **LINEAR))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def nats(name, text=TEXT, **settings):
    model = load_model(str(name), Compute(precision="float32", **settings))
    ids = model.tokenizer.encode(text)
    return model.token_losses([ids[:1]], [ids[1:]])[0]


@torch.no_grad()
def plain_nats(model, text=TEXT, tokenizer=None):
    tokenizer = tokenizer or transformers.ByT5Tokenizer()
    ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
    logits = model(input_ids=ids[None, :-1]).logits[0, :, : len(tokenizer)]
    return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").numpy()


def restate(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_an_adapter_scores_as_its_merged_weights_in_a_batch_and_a_stream(base, tmp_path):
    served = Pair(tmp_path)
    served.plain = adapt(base, tmp_path).merge_and_unload()
    served.assert_exact(["One", "A longer context"], [" and its span", "."])
    assert nats(tmp_path).sum() == pytest.approx(plain_nats(served.plain).sum(), rel=1e-5)
    assert nats(base).sum() != pytest.approx(nats(tmp_path).sum(), rel=1e-3)
    assert served.model.base == str(base)


KINDS = {
    "DoRA": lambda: peft.LoraConfig(use_dora=True, use_rslora=True, **LINEAR),
    "IA3": lambda: peft.IA3Config(feedforward_modules=["down_proj"], **LINEAR),
    "a tied output layer": lambda: peft.LoraConfig(target_modules=["lm_head"]),
    "tied embeddings": lambda: peft.LoraConfig(target_modules=["embed_tokens"]),
    "whole modules": lambda: peft.LoraConfig(modules_to_save=["lm_head", "norm"], **LINEAR),
    "some tokens": lambda: peft.LoraConfig(trainable_token_indices=[100, 104], **LINEAR),
}


@pytest.mark.parametrize("kind", KINDS)
def test_merging_changes_nothing_that_the_adapter_computed(base, tmp_path, kind):
    expected = plain_nats(adapt(base, tmp_path, KINDS[kind]()))
    np.testing.assert_allclose(nats(tmp_path), expected, atol=1e-4)


WITH_ADDED_TOKENS = {
    "neither end": LINEAR,
    "both ends whole": LINEAR | {"modules_to_save": ["embed_tokens", "lm_head"]},
    "the embeddings whole": LINEAR | {"modules_to_save": ["embed_tokens"]},
    "the output layer whole": LINEAR | {"modules_to_save": ["lm_head"]},
    "both ends by LoRA": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "the embeddings by LoRA": {"target_modules": ["q_proj", "embed_tokens"]},
    "the output layer by LoRA": {"target_modules": ["q_proj", "lm_head"]},
    "the new rows": LINEAR | {"trainable_token_indices": [384]},
}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("trained", WITH_ADDED_TOKENS)
def test_an_adapter_brings_its_added_tokens(tmp_path, trained, tied, logged):
    base = byte_model(tmp_path / "base", "llama", **LLAMA | {"tie_word_embeddings": tied})
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.add_tokens(["silently"])
    tokenizer.save_pretrained(folder := tmp_path / "adapter")
    model = adapt(base, folder, peft.LoraConfig(**WITH_ADDED_TOKENS[trained]), len(tokenizer) + 6)
    lost = (
        not tied and "by LoRA" in trained and "both" not in trained
    )  # peft saves only the end that it trained
    expected = plain_nats(model, tokenizer=tokenizer)
    np.testing.assert_allclose(nats(folder), expected, atol=2e-3 if lost else 1e-4)
    assert any("lacks its added tokens' rows" in line for line in logged) == lost


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "mistral3", "qwen3_vl"])
def test_an_adapter_trained_through_the_multimodal_class_scores_as_it_did_there(tmp_path, kind):
    text = SHAPE | {"vocab_size": 260, "intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
    text |= {"layer_types": ["full_attention"] * 2} if kind == "qwen3_5" else {}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision | {"depth": 1})
    whole = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    whole.from_config(config).save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    served = Pair(tmp_path / "adapter")
    served.plain = adapt(base, served.name, kind=whole)
    served.assert_exact(["One", "A longer context"], [" and its span", "."])
    alone = plain_nats(whole.from_pretrained(base), tokenizer=served.tokenizer.hf)
    np.testing.assert_allclose(nats(base), alone, atol=1e-4)
    assert np.abs(nats(served.name) - alone).max() > 0.01


@pytest.mark.parametrize("downloaded", [[], ["adapter_model.safetensors", "tokenizer_config.json"]])
def test_an_adapter_on_the_hub_brings_its_chat_template(base, tmp_path, hub, downloaded):
    adapt(base, folder := tmp_path / "adapter")
    tokenizer, chat = transformers.ByT5Tokenizer(), [{"role": "user", "content": "Hello"}]
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    assert (folder / "chat_template.jinja").exists()
    hub.push("lab/adapter", folder)
    for file in downloaded:
        huggingface_hub.hf_hub_download("lab/adapter", file)
    expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    for _ in range(2):
        hub.requests.clear()
        assert load_model("lab/adapter", Compute()).tokenizer.render_chat(chat) == expected
    assert not hub.requests


def test_a_base_that_has_moved_is_named_by_the_flag(base, tmp_path):
    expected = plain_nats(adapt(base, tmp_path))
    restate(tmp_path, base_model_name_or_path="/scratch/gone")
    with pytest.raises(InputError, match=r"/scratch/gone does not exist.*--neuron\.base_model"):
        nats(tmp_path)
    np.testing.assert_allclose(nats(tmp_path, base_model=str(base)), expected, atol=1e-4)


def test_an_adapter_beside_its_base_is_applied_once_with_a_warning(base, tmp_path, logged):
    expected = plain_nats(adapt(base, tmp_path))
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    with pytest.raises(
        InputError, match=f"both a model and an adapter.*{tmp_path}/config.json.*/adapter_config.json"
    ):
        nats(tmp_path)
    np.testing.assert_allclose(nats(tmp_path / "adapter_config.json"), expected, atol=1e-4)
    np.testing.assert_allclose(nats(tmp_path / "config.json"), nats(base), atol=1e-6)

    (tmp_path / "adapter_config.json").unlink()
    nats(tmp_path)
    assert "go unused: adapter_model.safetensors" in logged[0]


def test_an_adapter_on_the_hub_takes_the_revision_of_its_base_that_it_names(base, tmp_path, hub):
    expected = plain_nats(adapt(base, tmp_path / "adapter"))
    restate(tmp_path / "adapter", base_model_name_or_path="lab/base", revision="v1")
    hub.push("lab/base", byte_model(tmp_path / "later", "llama", seed=1, **LLAMA))
    commits = hub.push("lab/adapter", tmp_path / "adapter"), hub.push("lab/base", base, "v1")
    np.testing.assert_allclose(nats("lab/adapter"), expected, atol=1e-4)
    hub.requests.clear()
    model = load_model("lab/adapter", Compute())
    assert model.origin == [f"commit {commits[0]}", f"base lab/base@{commits[1]}"]
    assert not hub.requests


def test_a_fingerprint_covers_the_adapter_and_its_base(base, tmp_path):
    adapt(base, tmp_path / "a")
    adapt(base, tmp_path / "b", KINDS["IA3"]())
    other = str(byte_model(tmp_path / "other", "llama", seed=1, **LLAMA))
    cases = [(base, None), (tmp_path / "a", None), (tmp_path / "b", None), (tmp_path / "a", other)]
    assert len({load_model(str(name), Compute(base_model=on)).fingerprint for name, on in cases}) == 4


def test_training_from_an_adapter_trains_every_weight(base, tmp_path):
    adapt(base, tmp_path)
    model, _ = load_pretrained(str(tmp_path), Compute())
    assert all(weight.requires_grad and "lora" not in name for name, weight in model.named_parameters())


OTHER_BASES = {
    "wider": ("llama", LLAMA | {"hidden_size": 32}),
    "deeper": ("llama", LLAMA | {"num_hidden_layers": 3}),
    "shallower": ("llama", LLAMA | {"num_hidden_layers": 1}),
    "another architecture": ("gpt2", {}),
}


@pytest.mark.parametrize("other", OTHER_BASES)
def test_an_adapter_for_another_base_is_refused(base, tmp_path, other):
    adapt(base, tmp_path / "adapter")
    kind, settings = OTHER_BASES[other]
    with pytest.raises(InputError, match=r"does not fit .*--neuron\.base_model") as caught:
        nats(tmp_path / "adapter", base_model=str(byte_model(tmp_path / "other", kind, **settings)))
    assert "\n" not in str(caught.value)


FAULTS = {
    "has no adapter_model": lambda folder: (folder / "adapter_model.safetensors").unlink(),
    "cannot load the adapter of": lambda folder: (folder / "adapter_model.safetensors").write_text("cut"),
    "cannot load the adapter_config": lambda folder: (folder / "adapter_config.json").write_text("[]"),
    "names no base": lambda folder: restate(folder, base_model_name_or_path=None),
    "is its own base": lambda folder: restate(folder, base_model_name_or_path=str(folder)),
    "an adapter for SEQ_CLS": lambda folder: restate(folder, task_type="SEQ_CLS"),
    "(?i)aLoRA": lambda folder: restate(folder, alora_invocation_tokens=[5]),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_fault_in_an_adapter_is_named(base, tmp_path, cause):
    adapt(base, folder := tmp_path / "a")
    FAULTS[cause](folder)
    with pytest.raises(InputError, match=cause):
        nats(folder)


def test_an_adapter_that_cannot_be_merged_is_refused(base, tmp_path):
    adapt(base, tmp_path, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(InputError, match="PROMPT_TUNING adapter, which cannot be merged"):
        nats(tmp_path)


@pytest.mark.parametrize("start", ["pissa_niter_4", "corda", "lora_ga"])
def test_an_adapter_whose_files_cannot_restore_its_base_is_refused_by_name(base, tmp_path, start):
    adapt(base, tmp_path)
    restate(tmp_path, init_lora_weights=start)
    with pytest.raises(InputError, match=f"begun with {start}.*cannot restore"):
        nats(tmp_path)
