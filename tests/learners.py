"""Models that train in milliseconds, text for them, and quick ways to run `logitnet train`."""

import contextlib
import io
import json
import multiprocessing
import os
import random
import signal
import socket

from neurons.cli import main
from neurons.config.train import TrainDataset

SHAPE = ("batch_size", "block_size")
ANIMALS = ["cat", "dog", "hen", "fox", "owl", "eel", "ant", "bee"]
NUMBERS = ["101", "2468", "37", "9005", "555", "86", "7420", "13"]


def byte_model(folder, width=32, **settings):
    """GPT-2 with a token for each byte, and a window of 128."""
    import torch
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    GPT2Tokenizer(vocab={piece: at for at, piece in enumerate(pieces)}, merges=[]).save_pretrained(folder)
    shape = {"n_embd": width, "n_layer": 2, "n_head": 2, "n_positions": 128, "vocab_size": len(pieces)}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = GPT2Config(**shape | settings, bos_token_id=256, eos_token_id=256)
        GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def write_text(path, count, words=ANIMALS, seed=0, length=12):
    """`count` documents, each of `length` random `words`."""
    dice = random.Random(seed)
    path.write_text("\n\n".join(" ".join(dice.choices(words, k=length)) for _ in range(count)) + "\n")
    return path


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def flags(**settings):
    """Flags of the `train` section, and the shape of a batch."""
    return [f"--{'dataset' if name in SHAPE else 'train'}.{name}={value}" for name, value in settings.items()]


def sections(kind, paths, **settings):
    """The same settings as objects: a TrainDataset and a `kind`."""
    shape = {name: settings.pop(name) for name in SHAPE if name in settings}
    return TrainDataset(path=list(paths), seed=1, **shape), kind(**settings)


def logitnet(*args):
    """Run a command in this process: its exit code, stdout and stderr."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = main(["logitnet", *map(str, args)])
    return code, out.getvalue(), err.getvalue()


def report(*args):
    code, out, err = logitnet(*args, "--json")
    assert code == 0, err
    return json.loads(out)


def train_line(model, path, output, seed=1, **settings):
    chosen = flags(**{"block_size": 32, "learning_rate": 0.01} | settings)
    seeded = [] if seed is None else ["--dataset.seed", seed]
    return ["train", model, "--dataset.path", path, "--output", output, *seeded, *chosen]


def train(*args, **settings):
    return report(*train_line(*args, **settings))


def read_log(output, event="step"):
    path = output / "loss.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]


def read_weights(output):
    return (output / "model.safetensors").read_bytes()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def background(log, args, signal_at=None, **environment):
    """A command in a process of its own, forked from one that has already imported torch.

    With `signal_at=(step, number)` it gets that signal just after that step, however busy the machine is.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["neurons.training.run", "transformers.models.gpt2.modeling_gpt2"])
    settings = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    process = context.Process(target=_child, args=(log, args, signal_at, settings))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _child(log, args, signal_at, environment):
    from neurons.training.output import Output

    def log_and_signal(self, entry, real=Output.log):
        size = real(self, entry)
        if (entry["event"], entry["step"]) == ("step", signal_at[0]):
            signal.raise_signal(signal_at[1])
        return size

    if signal_at:
        Output.log = log_and_signal
    os.environ.update(environment)
    with log.open("w", buffering=1) as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
        raise SystemExit(main(["logitnet", *map(str, args)]))
