"""Models that would get a wrong score, or a slow one, if they were taken for ordinary."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.architectures import AGREES, REFUSED, build, byte_tokenizer, examine
from neurons.config.common import Compute
from neurons.model.loading import load_model
from protocol.errors import InputError
from tests.direct import Pair
from tests.learners import logitnet, write_text
from tests.network import model_service

CONTEXTS, SPANS = ["Hello there, my friend", "x", "The quick"], [" and more", " é!", " ok then"]
FUSED, PADDED = "a fused step", "padded, a cache"
FAMILIES = {
    "llama with biases": FUSED,  # rotary positions
    "gpt2": FUSED,  # learned positions
    "qwen3 with a window": PADDED,
    "phi3 with LongRoPE": PADDED,
    "bloom": PADDED,  # ALiBi
    "gemma3": PADDED,  # images too, a sliding window, and a scale that bfloat16 would round
    "olmo": PADDED,  # no weights but those of its linear layers
    "llama4_text": PADDED,  # attention in chunks, with a temperature that grows
    "doge": PADDED,  # attention to the best keys
    "mixtral": PADDED,  # experts
    "deepseek_v3": PADDED,  # latent attention
    "qwen3_next": PADDED,  # linear attention among full
    "mamba": "padded, a cache, unsliced",  # forgets its state when it is fed a slice
    "bart": "row by row, a cache",  # counts positions by column
    "rwkv": "row by row, a cache",  # ignores the mask, and names its cache otherwise
    "roberta": "row by row, no cache",  # counts positions in its own way
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_one_of_each_family_gives_what_a_plain_pass_gives_by_its_fastest_route(name):
    result = examine(name)
    assert (result.outcome, result.note) == (AGREES, FAMILIES[name])


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    assert examine("xlnet").outcome == REFUSED
    build("llama that is not causal", tmp_path / "model")
    code, out, err = logitnet("eval", tmp_path / "model", "--dataset.path", write_text(tmp_path / "a.txt", 2))
    files, begins, refusal = err.splitlines()
    assert (code, out) == (2, "") and "Files: " in files and "Begins: " in begins and "not causal" in refusal


@pytest.mark.parametrize("name", ["mamba", "rwkv"])
def test_a_recurrent_model_is_fed_each_token_once_and_its_state_is_counted(tmp_path, name):
    build(name, tmp_path)
    served, fed = Pair(tmp_path), []
    embeddings = served.model.runner.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    served.streamed(["x" * 10, "y" * 10], [[70] * 20] * 2)
    assert sum(fed) == 2 * (10 + 19)
    config = served.plain.config
    if name == "mamba":
        floats = config.intermediate_size * (config.state_size + config.conv_kernel)
    else:
        floats = 5 * config.hidden_size
    assert served.model.cache_bytes_per_token == 0
    assert served.model.state_bytes_per_row == pytest.approx(4 * floats * config.num_hidden_layers, rel=0.02)
    with model_service(served.model) as service:
        asyncio.run(service.stream(["a", "b", "c"], 0).start())
    assert service.scheduler.cached_bytes == 3 * served.model.state_bytes_per_row


HOMEMADE = """
import torch
import transformers
from torch import nn


class Settings(transformers.PreTrainedConfig):
    model_type = "homemade"


class Homemade(transformers.PreTrainedModel):
    config_class = Settings

    def __init__(self, config):
        super().__init__(config)
        self.table, self.out = nn.Embedding(260, 128), nn.Linear(128, 260)
        self.post_init()

    def forward(self, input_ids, {arguments}):
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        means = (self.table(input_ids) * mask[..., None]).cumsum(1) / mask.cumsum(1)[..., None]
        return transformers.modeling_outputs.CausalLMOutput(logits=self.out(means.cumsum(1)))
"""


def homemade(folder, arguments):
    """A user's own class: no get_input_embeddings, no cache, and NaN wherever there is padding."""
    (folder / "homemade.py").write_text(HOMEMADE.format(arguments=arguments))
    classes = {"AutoConfig": "homemade.Settings", "AutoModelForCausalLM": "homemade.Homemade"}
    (folder / "config.json").write_text(json.dumps({"model_type": "homemade", "auto_map": classes}))
    torch.manual_seed(0)
    shapes = {"table.weight": (260, 128), "out.weight": (260, 128), "out.bias": (260,)}
    weights = {name: 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    byte_tokenizer().save_pretrained(folder)
    return weights


def trusted(folder):
    return load_model(str(folder), Compute(device="cpu", precision="float32", trust_remote_code=True))


def test_a_custom_class_is_scored_right_even_if_padding_gives_nan(tmp_path):
    weights = homemade(tmp_path, "attention_mask=None")

    def direct(ids):
        means = weights["table.weight"][ids].cumsum(0) / torch.arange(1, len(ids) + 1)[:, None]
        return (means.cumsum(0) @ weights["out.weight"].T + weights["out.bias"]).log_softmax(-1).numpy()

    served = Pair(tmp_path)
    served.model, served.direct = trusted(tmp_path), direct
    served.assert_exact(CONTEXTS, SPANS)


def test_a_class_that_needs_more_than_text_is_refused_in_one_line(tmp_path):
    homemade(tmp_path, "pixel_values, attention_mask=None")
    with pytest.raises(InputError, match=r"Homemade cannot run on text alone: .*pixel_values'\.$"):
        trusted(tmp_path)
