"""A tiny random model of every causal architecture, scored in every way, against one plain pass.

Each is loaded as a real one is: tuned, and with its weights kept in the bfloat16 that they were saved in.
"""

import argparse
import json
import os
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tokenizers
import torch
import transformers
from loguru import logger
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.harness import print_table
from benchmarks.tiny_configs import SWITCH, VARIANTS, VOCABULARY, WINDOW, tiny_config
from neurons.model.transformers import half_weights, loading, probe, tuning
from neurons.sampling.row import Row
from neurons.scoring.bits import bits
from protocol.errors import InputError
from protocol.synapse import Query
from tests.direct import Pair, standard
from utils.jobs import finish

TOLERANCE = 1e-3  # nats, for the worst token
MOST_WEIGHTS = 20_000_000
SLICES = (512, 16)  # tokens: rows that share one slice, and rows that take several
TEXT = "Jackdaws,love;my(big)sphinx-of=quartz!0123456789?Vexing+WALTZ"  # a byte is a token
# (context, span) in tokens: under the switch, across it, past it, across a page, and to the window's end.
ROWS = ((1, 2), (SWITCH - 2, 5), (5, 3), (SWITCH + 5, 4), (-10, 4), (-3, 3))
AGREES, REFUSED, WRONG, UNBUILT = "agrees", "refused", "WRONG", "not built"


@dataclass(frozen=True)
class Result:
    outcome: str
    note: str  # its route, or the reason
    error: float | None = None


def byte_tokenizer():
    """A token for each byte, after a few special ones."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    special = [f"<{at}>" for at in range(VOCABULARY - len(letters))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: at for at, piece in enumerate(special + letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[0])


def build(name, folder, dtype=torch.float32):
    """Save a model whose context matters: no weight is small, and no bias or gate is 0."""
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(tiny_config(name)).num_parameters()
    if size > MOST_WEIGHTS:
        raise ValueError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    config = tiny_config(name)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for weight in model.requires_grad_(False).parameters():
        if weight.is_floating_point():
            weight.normal_(std=0.2) if weight.ndim > 1 else weight.add_(0.1 * torch.randn_like(weight))
    model.to(dtype).save_pretrained(folder)
    if type(model.config) is not type(config):  # the text part of a larger model
        config.dtype = dtype
        config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


@contextmanager
def taken_for_large(home):
    """Models of any size get the speed-ups that only large ones gain by, measured afresh."""
    with (
        patch.dict(os.environ, LOGITNET_HOME=home),
        patch.object(loading, "LARGE_WEIGHTS", -1),
        patch.object(half_weights, "LEAST_WEIGHTS", 0),
        patch.object(tuning, "LEAST_WIDTH", 0),
        patch.object(probe, "TEXT", probe.TEXT[:WINDOW]),
    ):
        yield


def examine(name, dtype=torch.bfloat16):
    with tempfile.TemporaryDirectory() as folder, taken_for_large(folder):
        served = Pair(folder)
        try:
            build(name, folder, dtype)
            if not served.plain(torch.tensor([[5, 6, 7]]), use_cache=False).logits.isfinite().all():
                raise ValueError("plain transformers gives NaN")
        except Exception as error:  # noqa: BLE001 - each architecture fails in its own way
            return Result(UNBUILT, _line(error))
        try:
            route = _route(served.model)
        except InputError as error:
            return Result(REFUSED, str(error).replace(folder, "it"))
        errors = dict(_errors(served))
    worst = max(errors, key=lambda way: np.nan_to_num(errors[way], nan=np.inf))
    if errors[worst] <= TOLERANCE:
        return Result(AGREES, route, errors[worst])
    failed = [way for way in errors if not errors[way] <= TOLERANCE]
    return Result(WRONG, f"{route}: {'; '.join(failed)}", errors[worst])


def _errors(served):
    """The worst token's error in nats, for each way to score."""
    model, encode = served.model, served.tokenizer.encode
    window = min(model.window, WINDOW)

    def direct(ids):
        """Under LongRoPE a row's length changes all of it, and no prediction may know the length to come."""
        if "longrope" not in served.plain.config.to_json_string():
            return served.direct(ids)
        return np.stack([served.direct(ids[: at + 1])[-1] for at in range(len(ids))])

    def losses(context, target):
        return -direct(context + target[:-1])[len(context) - 1 + np.arange(len(target)), target]

    texts = [
        (TEXT[at:][: known % window], TEXT[at:][known % window : window][:span])
        for at, (known, span) in enumerate(ROWS)
    ]
    contexts, targets = ([encode(text) for text in side] for side in zip(*texts, strict=True))
    whole = [losses(*row) for row in zip(contexts, targets, strict=True)]
    queries = [[TEXT[at:][:length] for at in range(2)] for length in (SWITCH - 1, window)]
    listed = [[direct(encode(text)) for text in query] for query in queries]
    for size in SLICES:
        model.runner.slice_tokens = size
        yield f"rows in slices of {size}", _worst(model.token_losses(contexts, targets), whole)
        streamed = served.streamed([context for context, _ in texts], targets)
        yield f"stream in slices of {size}", _worst(streamed, whole, rounding=2**-11)  # float16 on the wire
        found = [row for query in queries for row in _causal_lm(served, query)]
        expected = [row[:, encode(TEXT)] for query in listed for row in query]
        yield f"TextCausalLM in slices of {size}", _worst(found, expected)
    choices = [encode(TEXT[at : 2 * at]) for at in (1, 3, 2)]
    expected = [losses(contexts[-2], choice) for choice in choices]
    yield (
        "choices after one context",
        _worst(finish(model.choice_losses(model.begin(contexts[-2]), choices)), expected),
    )
    means = [cost.bits.mean() * np.log(2) for cost in finish(bits(model, [Row(*text) for text in texts]))]
    yield "eval", _worst(means, [np.mean(row) for row in whole])


def _causal_lm(served, texts):
    """Log-probabilities [rows, positions, the letters of TEXT]."""
    ids = {letter: standard(letter)[0] for letter in TEXT}
    query = Query(np.array([[ids[letter] for letter in text] for text in texts]), 0, VOCABULARY)
    reply = finish(served.responder.forward(query)).lm
    shares = [np.where(reply.tokens == ids[letter], reply.probabilities, 0).sum(-1) for letter in TEXT]
    return np.log(np.stack(shares, -1))


def _worst(found, expected, rounding=0.0):
    found, expected = (np.concatenate([np.ravel(row) for row in rows]) for rows in (found, expected))
    return float(np.max((np.abs(found - expected) - rounding * np.abs(expected)).clip(min=0)))


def _route(model):
    if model.paged:
        return "a fused step"
    runner = model.runner
    cache = "a cache" if runner.slices else "a cache, unsliced" if runner.has_cache else "no cache"
    return f"{'padded' if runner.pads else 'row by row'}, {cache}"


def _line(error):
    logger.debug("".join(traceback.format_exception(error, limit=-2)))
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _results(names, dtype, record):
    """Each name with its result. Those in the file `record` are read from it, and the others are added."""
    lines = record.read_text().splitlines() if record.exists() else []
    known = {name: Result(**fields) for name, fields in map(json.loads, lines)}
    for name in names:
        if name not in known:
            try:
                known[name] = examine(name, dtype)
            except Exception as error:  # noqa: BLE001 - a traceback in the product counts against it
                known[name] = Result(WRONG, _line(error))
            with record.open("a") as file:
                print(json.dumps([name, asdict(known[name])]), file=file)
        yield name, known[name]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VARIANTS])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="as saved")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keep results here, and repeat none")
    parser.add_argument("--debug", action="store_true", help="log tracebacks, and why a route is passed over")
    options, counts = parser.parse_args(), Counter()
    if unknown := set(options.names) - {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VARIANTS}:
        parser.error(f"no architecture is called {min(unknown)}")

    def rows(record):
        for name, result in _results(options.names, getattr(torch, options.dtype), record):
            counts[result.outcome, result.note if result.outcome == AGREES else "", name in VARIANTS] += 1
            yield name, result.outcome, "" if result.error is None else f"{result.error:.0e}", result.note

    if not options.debug:
        logger.remove()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.NamedTemporaryFile() as scratch:
        header = ["architecture", "outcome", "worst token, nats", "route or reason"]
        print_table(header, rows(options.resume or Path(scratch.name)))
    kinds = sorted({key[:2] for key in counts})
    totals = [(*kind, counts[*kind, False], counts[*kind, True]) for kind in kinds]
    print_table(["outcome", "route", "architectures", "variants"], totals)
    return any(outcome == WRONG for outcome, _ in kinds)


if __name__ == "__main__":
    sys.exit(main())
