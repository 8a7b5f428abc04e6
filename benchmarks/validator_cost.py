"""A real core_validator's CPU time for each peer, against what a real server spends answering it.

One peer of each step is the real server. The others are stand-ins that declare its tokenizer.
"""

import contextlib
import io
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
from loguru import logger

from benchmarks import processes, workload
from benchmarks.harness import Spread, machine, print_table, ratio
from neurons.commands.core_validator import CoreValidator
from neurons.config.validator import Nucleus

STAND_INS = "import asyncio, benchmarks.stand_ins as peers; asyncio.run(peers.serve({!r}, {}))"


def spent(server, others):
    """CPU seconds so far. The validator's take in its tokenizer processes, but not this thread's."""
    this = psutil.Process()
    threads = {thread.id: thread.user_time + thread.system_time for thread in this.threads()}
    reference = sum(threads[t.native_id] for t in threading.enumerate() if t.name.startswith("reference"))
    helpers = sum(sum(child.cpu_times()[:2]) for child in this.children() if child.pid not in others)
    return {
        "server": sum(psutil.Process(server).cpu_times()[:2]),
        "validator": time.process_time() - time.thread_time() - reference + helpers,
        "reference": reference,
    }


def watch(report, steps, ended, server, others):
    """What has been spent at the end of each step. After the last, it stops the validator."""
    marks = []
    while len(marks) < steps and not ended.wait(0.01):
        if report.exists():
            statuses = {peer["status"] for peer in json.loads(report.read_text())["peers"]}
            marks.append(spent(server, others) | {"statuses": statuses})
            report.unlink()
    if not ended.is_set():
        psutil.Process().terminate()
    return marks


def measure(name, flags):
    with (
        processes.scratch_home() as folder,
        processes.server(name) as server,
        processes.python("-c", STAND_INS.format(name, flags.peers - 1)) as stand_ins,
        ThreadPoolExecutor(1) as watcher,
    ):
        report, ended = folder / "report.json", threading.Event()
        pids = {server.pid, stand_ins.pid}
        watching = watcher.submit(watch, report, flags.rounds + 1, ended, server.pid, pids)
        line = [f"--dataset.path={flags.text}", f"--report.path={report}", f"--nucleus.topk={flags.peers}"]
        line += ["--neuron.device=cpu", "--dendrite.timeout=300", "--stream.timeout=600"]
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                CoreValidator.parse(line).run()
        finally:
            ended.set()
        marks = watching.result()
    if failures := set().union(*(mark["statuses"] for mark in marks)) - {"ok"}:
        raise SystemExit(f"Some peers failed, so the figures would mislead: {', '.join(failures)}")
    # The first step, which starts the tokenizer processes, is the warm-up.
    answering = [after["server"] - before["server"] for before, after in pairwise(marks)]
    yield name, "server", Spread.of(answering), ""
    for part in ("validator", "reference"):
        seconds = [(after[part] - before[part]) / flags.peers for before, after in pairwise(marks)]
        yield name, part, f"{Spread.of(seconds):.3f}", f"{ratio(seconds, answering):.1%}"


def main():
    parser = workload.flags(__doc__, workload.MODELS[:1], rounds=3)
    parser.add_argument("--peers", type=int, default=Nucleus().topk)
    flags = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, which would count as the server's work
    logger.remove()
    print(f"{machine()}; one thread each, {flags.rounds} steps of {flags.peers} peers")
    rows = (row for name in flags.models for row in measure(name, flags))
    print_table(["Model", "Part", "CPU seconds for each peer", "Share of the server's"], rows)


if __name__ == "__main__":
    main()
