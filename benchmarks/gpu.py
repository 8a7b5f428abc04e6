"""Random Llamas on a GPU: the stream's bits against a plain float32 pass, and its speed against a plain loop.

It needs no network. The 8B model wants a card of 48 GB, and 16 GB of disk.
"""

import argparse
import asyncio
import gc
import itertools
import os
import statistics
import string
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from benchmarks.harness import machine, print_table, timed
from neurons.config.common import Compute
from neurons.model.devices import pick_device
from neurons.model.loading import load_model
from tests.direct import stream_nats
from tests.network import model_service

NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {"1B": (2_048, 8_192, 16, 32, 8), "8B": (4_096, 14_336, 32, 32, 8), "tiny": (128, 256, 2, 4, 2)}
ROWS = (16, 256)
CONTEXT = 32  # tokens
MEAN_NATS, WORST_NATS = 0.001, 0.05  # the stream's own rounding to float16 is up to 0.004


def write_llama(folder, size, vocabulary, device):
    """Its weights are bfloat16, as published ones are. Text is cut into single letters."""
    words = map("".join, itertools.product(string.ascii_letters, repeat=3))
    pieces = itertools.chain(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(pieces, range(vocabulary), strict=False)), [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    shape = dict(zip(NAMES, SHAPES[size], strict=True))
    config = transformers.LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=size == "1B", **shape)
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return tokenizer


@torch.inference_mode()
def one_pass(model, ids):
    """The nats of each token after the context, a row at a time."""
    passes = ((model(row[None, :-1]).logits[0, CONTEXT - 1 :], row[CONTEXT:]) for row in ids.to(model.device))
    return torch.stack([torch.nn.functional.cross_entropy(*each, reduction="none") for each in passes]).cpu()


@torch.inference_mode()
def plain_loop(model, ids):
    """The same from transformers' cache, with each step's nats brought to the host."""
    ids, cache, start = ids.to(model.device), None, 0
    for end in range(CONTEXT, ids.shape[1]):
        output = model(ids[:, start:end], cache=cache, use_cache=True, logits_to_keep=1)
        torch.nn.functional.cross_entropy(output.logits[:, 0].float(), ids[:, end], reduction="none").cpu()
        cache, start = output.cache, end


def measure(size, device, flags):
    vocabulary, span = (512, 4) if flags.tiny else (128_256, 64)
    random = np.random.default_rng(0)
    contexts = ["".join(random.choice(list(string.ascii_letters), CONTEXT)) for _ in range(max(ROWS))]
    targets = random.integers(vocabulary, size=(max(ROWS), span)).tolist()

    def seconds(work):
        return statistics.median([timed(work)() for _ in range(1 + flags.rounds)][1:])

    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOGITNET_HOME"] = str(Path(folder, "home"))
        tokenizer = write_llama(folder, size, vocabulary, device)
        ids = torch.tensor([tokenizer.encode(a).ids + b for a, b in zip(contexts, targets, strict=True)])
        load = transformers.AutoModelForCausalLM.from_pretrained
        expected = one_pass(load(folder, dtype=torch.float32, device_map=device), ids[: ROWS[0]]).numpy()
        gc.collect()
        plain = load(
            folder, dtype=torch.float32 if device.type == "cpu" else torch.bfloat16, device_map=device
        )
        theirs = {
            rows: seconds(lambda rows=rows, plain=plain: plain_loop(plain, ids[:rows])) for rows in ROWS
        }
        del plain
        gc.collect()
        model = load_model(folder, Compute(device=str(device)))
        with model_service(model) as service:
            for rows in ROWS:
                nats, width = [], service.vocabulary.width

                def play(rows=rows, nats=nats, width=width):
                    nats[:] = asyncio.run(
                        stream_nats(service.stream(contexts[:rows], 0), targets[:rows], width)
                    )

                ours = seconds(play)
                gaps = np.array(nats[: ROWS[0]]) - expected
                yield (
                    model.precision,
                    rows,
                    rows * span / ours,
                    theirs[rows] / ours,
                    gaps.mean(),
                    abs(gaps).max(),
                )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=["1B", "8B"], default=["1B", "8B"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, which a CPU can run")
    flags, device, wrong = parser.parse_args(), pick_device("auto"), []
    if device.type == "cpu" and not flags.tiny:
        parser.error("there is no GPU here; --tiny runs on a CPU")
    transformers.logging.disable_progress_bar()
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} of {machine()}")

    def lines():
        for size in ["tiny"] if flags.tiny else flags.sizes:
            for precision, rows, rate, ratio, mean, worst in measure(size, device, flags):
                wrong.append(not (abs(mean) < MEAN_NATS and worst < WORST_NATS))
                yield size, precision, rows, f"{rate:,.0f}", f"{ratio:.2f}", f"{mean:+.5f}", f"{worst:.4f}"

    header = (
        "Model",
        "Precision",
        "Rows",
        "Tokens a second",
        "Against the loop",
        "Nats a token over float32",
        "Worst token",
    )
    print_table(header, lines())
    return "The stream's bits are not those of the plain pass." if any(wrong) else 0


if __name__ == "__main__":
    sys.exit(main())
