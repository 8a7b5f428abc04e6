"""How long `logitnet compare` takes at its defaults. `harness` and `letters` need the extra `bench`.

python -m benchmarks.verdict harness MODEL...    a server and a local entrant, against lm-evaluation-harness
python -m benchmarks.verdict distance            a server with almost no model, 100 ms away
python -m benchmarks.verdict memory              the referee's peak, at the widest challenge and at 16 rows
python -m benchmarks.verdict answers MODEL...    conversations against plain text of the same lengths
python -m benchmarks.verdict questions MODEL...  a question read once, against once for each choice
python -m benchmarks.verdict letters MODEL...    whether `letter` makes lm-evaluation-harness's choices
"""

import argparse
import asyncio
import math
import os
import subprocess
import sys
import time
from itertools import pairwise
from unittest.mock import patch

import numpy as np
from loguru import logger

from benchmarks import processes, workload
from benchmarks.harness import Spread, data_file, interleave, machine, print_table, ratio, timed
from neurons.compare import compare
from neurons.compare.referee import Referee
from neurons.config.common import Compute
from neurons.config.dataset import Dataset
from neurons.corpus.questions import load_questions
from neurons.model.loading import load_model
from neurons.scoring.questions import Answerer
from protocol.storage import home
from protocol.synapse import Message
from tests.chats import write_chats
from tests.distance import delayed
from tests.learners import write_records
from tests.tiny import tiny_gpt2
from utils.jobs import finish

ROWS, CONTEXT, SPAN = 128, 128, 896
WHOLE_FILE = {"split": "file", "reuse": True}


def rate(entrant, text, **settings):
    """The kB a second that one entrant is shown, from the first challenge to the last."""
    run, seconds = Referee.run, []

    async def timed_run(*args):
        began = time.perf_counter()
        stopped = await run(*args)
        seconds.append(time.perf_counter() - began)
        return stopped

    time.sleep(processes.REST_SECONDS)
    with patch.object(Referee, "run", timed_run):
        [alone] = compare([entrant], text, **{"dataset": WHOLE_FILE} | settings).entrants
    if alone.failure:
        raise SystemExit(f"{entrant} failed: {alone.failure}")
    return alone.shown / seconds[0] / 1e3


def loglikelihoods(name, batch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(name, dtype="float32", device="cpu", batch_size=batch)

    def score(pairs):
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        return [each for each, _ in model.loglikelihood(requests, disable_tqdm=True)]

    return model, score


def harness(name, flags):
    rows, (_, score) = workload.Challenge.draw(flags.text, ROWS, CONTEXT, SPAN), loglikelihoods(name, 8)
    pairs = list(zip(rows.contexts, rows.spans, strict=True))
    size = sum(len("".join(pair).encode()) for pair in pairs)
    score(pairs[:8])
    with processes.server(name) as server:
        contenders = {
            "lm-evaluation-harness": lambda: size / timed(lambda: score(pairs))() / 1e3,
            "a local entrant": lambda: rate(name, flags.text, max_bytes=size),
            "a server on loopback": lambda: rate(server.address, flags.text, max_bytes=size),
        }
        yield from against_first(name, interleave(contenders, flags.rounds, warm_up=False))


def against_first(name, found):
    for contender, values in found.items():
        yield name, contender, f"{Spread.of(values).median:,.2f}", ratio(values, next(iter(found.values())))


def almost_no_model():
    return processes.server(tiny_gpt2(home() / "tiny", max_position_embeddings=1_024))


def distance(_, flags):
    async def far(uplink=math.inf, **settings):
        async with delayed(server.endpoint, 0.05, uplink) as line:
            return [await asyncio.to_thread(rate, line.address, flags.text, **settings)]

    with almost_no_model() as server:
        found = {
            "--stream.rows 16": asyncio.run(far(stream={"rows": 16}, max_bytes=16 * (CONTEXT + SPAN))),
            "the defaults": asyncio.run(far()),
            "the defaults, with 20 Mbit/s": asyncio.run(far(20e6)),
        }
    return against_first("100 ms away", found)


def memory(_, flags):
    def peak(rows):
        line = [f"--dataset.path={flags.text}", "--dataset.split=file", "--dataset.reuse", "--json"]
        line += [f"--stream.rows={rows}", f"--compare.max_bytes={256 * (CONTEXT + SPAN)}"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            [sys.executable, "-m", "neurons.cli", "logitnet", "compare", server.address, *line], **quiet
        ) as child:
            most = 0
            while os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                try:
                    most = processes.Child(child.pid, 0, "").peak_mib
                except TypeError:  # it has just ended
                    break
                time.sleep(0.02)
        if child.returncode:
            raise SystemExit(f"the referee exited with {child.returncode}.")
        return [most]

    with almost_no_model() as server:
        return against_first("the referee", {f"{rows} rows": peak(rows) for rows in (16, 256)})


def answers(name, flags):
    """Both are charged for the same answers, so the ratio of bytes is that of scored tokens too."""
    dice, chats = np.random.default_rng(0), []
    for passage in workload.passages(flags.text, ROWS, 1_200):
        words = passage.split()
        ends = np.cumsum([0, 30, dice.integers(10, 50), dice.integers(15, 100)])
        parts = [" ".join(words[first:last]) for first, last in pairwise(ends)]
        chats.append(
            [Message(*said)._asdict() for said in zip(("system", "user", "assistant"), parts, strict=True)]
        )
    pairs = [
        {"prompt": f"{s['content']} {u['content']}", "completion": f" {a['content']}"} for s, u, a in chats
    ]
    files = {
        "plain text": write_records(home() / "a.jsonl", pairs),
        "answers": write_chats(home() / "b.jsonl", chats),
    }
    with processes.server(name) as server:
        contenders = {
            kind: lambda path=path: rate(server.address, path, dataset={"reuse": True})
            for kind, path in files.items()
        }
        yield from against_first(name, interleave(contenders, flags.rounds, warm_up=False))


def some_questions(count):
    questions = load_questions(data_file("mmlu_medical.jsonl"), Dataset())
    return [each.asked for each in questions[:: len(questions) // count][:count]]


def questions(name, flags):
    model, asked = load_model(name, Compute()), some_questions(32)
    encode, answerer = model.tokenizer.encode, Answerer(model, "cloze")

    def apart():
        for text, choices in asked:
            model.token_losses(
                [encode(f"{text}\nAnswer:")] * len(choices), [encode(f" {c}") for c in choices]
            )

    work = {"once for each choice": apart, "once": lambda: finish(answerer.scores(asked))}
    contenders = {kind: lambda each=each: len(asked) / timed(each)() for kind, each in work.items()}
    return against_first(name, interleave(contenders, flags.rounds, warm_up=False))


def letters(name, flags):
    (theirs, score), asked, pairs = loglikelihoods(name, 1), some_questions(flags.questions), []
    for text, (a, b, c, d) in asked:
        prompt, space = f"{text}\nA. {a}\nB. {b}\nC. {c}\nD. {d}\nAnswer:", " "
        if theirs.tokenizer.chat_template:
            prompt, space = theirs.apply_chat_template([{"role": "user", "content": prompt}]), ""
        pairs += [(prompt, space + letter) for letter in "ABCD"]
    expected = np.reshape(score(pairs), (-1, 4))
    found = np.array(finish(Answerer(load_model(name, Compute()), "letter").scores(asked)))
    apart = np.ptp(found - expected, axis=1).max()
    yield name, len(asked), (found.argmax(1) == expected.argmax(1)).sum(), f"{apart:.5f}"


def main():
    headings = {
        harness: ["Model", "Contender", "kB a second", "Ratio"],
        distance: ["Server", "Width", "kB a second", "Ratio"],
        memory: ["Process", "Width", "MiB", "Ratio"],
        answers: ["Model", "Scored as", "kB a second", "Ratio"],
        questions: ["Model", "Read", "Questions a second", "Ratio"],
        letters: ["Model", "Questions", "Same choice", "Log-odds differ by at most"],
    }
    parts = {part.__name__: part for part in headings}
    parser = argparse.ArgumentParser(
        "python -m benchmarks.verdict", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("models", nargs="*", default=[workload.MODELS[-1]])
    parser.add_argument("--text", type=data_file, default="prose.txt")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--questions", type=int, default=200)
    flags = parser.parse_args()
    logger.remove()
    print(machine())
    with processes.scratch_home():
        part = parts[flags.part]
        print_table(headings[part], (line for name in flags.models for line in part(name, flags)))


if __name__ == "__main__":
    main()
