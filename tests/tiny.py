"""Tiny random models, one for each family of tokenizer. Each function fills a folder and returns it.

The window is 256 positions. Keyword arguments go to the model's configuration.
"""

import json
import string
from pathlib import Path

GPT2 = "openai-community/gpt2"
SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 256}
WORDS = ["the", "of", "and", "is", "in", "to", "capital", "France", "Paris"]


def tiny_model(folder, kind, tokenizer, seed=0, **settings):
    """Any architecture, by its `model_type`, with weights large enough for the context to matter."""
    import torch
    import transformers

    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = transformers.AutoConfig.for_model(
        kind, **SHAPE | ids | {"vocab_size": len(tokenizer)} | settings
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=0.25)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def hub_tokenizer(name, **options):
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True, **options)
        if len(tokenizer) > 1_000:
            return tokenizer
    except (OSError, ValueError):
        pass
    return AutoTokenizer.from_pretrained(name, **options)


def tiny_gpt2(folder, **settings):
    """GPT-2's tokenizer: no BOS, no pad token, and no translation."""
    return tiny_model(folder, "gpt2", hub_tokenizer(GPT2), **settings)


def tiny_opt(folder, **settings):
    """As in OPT: a BOS on every row, tokens beyond GPT-2's, and an output layer wider than the tokenizer."""
    tokenizer = hub_tokenizer(GPT2, add_bos_token=True, bos_token="</s>", eos_token="</s>", pad_token="<pad>")
    shape = {"ffn_dim": 32, "word_embed_proj_dim": 16, "vocab_size": len(tokenizer) + 13}
    return tiny_model(folder, "opt", tokenizer, **shape | settings)


def tiny_sentencepiece(folder, **settings):
    """Llama with T5's tokenizer, which normalises text and has no byte fallback."""
    shape = {"intermediate_size": 32, "num_key_value_heads": 1}
    return tiny_model(folder, "llama", hub_tokenizer("google-t5/t5-small"), **shape | settings)


def tiny_biogpt(folder, **settings):
    """A Python back end that marks the ends of words, with ASCII and a few whole words."""
    from transformers import BioGptTokenizer

    letters = string.ascii_letters + string.digits + string.punctuation
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *letters, *(letter + "</w>" for letter in letters)]
    merges = []
    for word in WORDS:
        parts = [*word[:-1], word[-1] + "</w>"]
        merges += [("".join(parts[:at]), parts[at]) for at in range(1, len(parts))]
    pieces = dict.fromkeys(pieces + [left + right for left, right in merges])
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({piece: at for at, piece in enumerate(pieces)}))
    (folder / "merges.txt").write_text("".join(f"{left} {right}\n" for left, right in merges))
    tokenizer = BioGptTokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
    return tiny_model(folder, "biogpt", tokenizer, **{"intermediate_size": 32} | settings)
