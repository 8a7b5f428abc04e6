"""A real core_server's time to start and its peak memory, against a process that only loads the model."""

import asyncio
import sys
from functools import partial

from benchmarks import processes, workload
from benchmarks.harness import Spread, interleave, machine, print_table, ratio, timed
from neurons.validator.code_length import Ledger
from neurons.validator.examiner import play
from protocol import Dendrite
from protocol.synapse import DEFAULT_LM_TOPK, DEFAULT_NEXT_TOPK, Query
from protocol.vocab.segment import Segmenter

LOAD = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32", local_files_only=True)
if sys.argv[2:]:
    with torch.no_grad():
        model(torch.tensor([[11]]))
print("ready", flush=True)
input()
"""
TOPK = {"TextCausalLMNext": (DEFAULT_NEXT_TOPK, 0), "TextCausalLM": (0, DEFAULT_LM_TOPK)}


def starts(name, flags):
    """The round of warm-up is the first start, which tunes."""

    def seconds(start):
        with start as child:
            return child.seconds

    contenders = {
        "plain": lambda: seconds(processes.python("-c", LOAD, name)),
        "server": lambda: seconds(processes.server(name)),
    }
    found = interleave(contenders, flags.rounds)
    medians = [f"{Spread.of(found[side]).median:.2f} s" for side in contenders]
    yield name, "second start", "import and load", *medians, ratio(found["server"], found["plain"])


def memory(name, flags):
    with processes.server(name):
        pass  # so that the one measured is a second start
    with processes.python("-c", LOAD, name, "one token") as child:
        plain = child.peak_mib
    with processes.server(name) as child:

        def ask(synapse, times):
            query = Query(workload.token_rows(flags.text, times * workload.ROWS), *TOPK[synapse])
            return timed(lambda: asyncio.run(Dendrite(timeout=900).ask(child.address, query)))

        for synapse in TOPK:
            ask(synapse, 1)()
        queries = child.peak_mib
        asyncio.run(stream(child.address, workload.Challenge.draw(flags.text)))
        usual = child.peak_mib
        sizes = [f"{size:,.0f} MiB" for size in (plain, usual)]
        yield name, "peak memory, default batch", "load and one token", *sizes, f"{usual / plain:.2f}"

        for synapse in TOPK:
            # Small requests before and after the large one, so that the machine's drift cancels.
            small, large = ask(synapse, 1), ask(synapse, 10)
            before, seconds, after = small() + small(), large(), small() + small()
            one = (before + after) / 4
            times = [f"{one:.2f} s", f"{seconds:.2f} s", f"{seconds / one:.1f}"]
            yield name, f"{synapse}, ten times the batch", "default batch", *times
        sizes = [f"{size:,.0f} MiB" for size in (queries, child.peak_mib)]
        yield (
            name,
            "peak memory, ten times the batch",
            "default batch",
            *sizes,
            f"{child.peak_mib / queries:.2f}",
        )


async def stream(address, challenge):
    async with Dendrite(timeout=900).connect(address) as connection:
        vocabulary = await connection.vocabulary()
        ledger = Ledger(list(map(Segmenter(vocabulary).cut, map(str.encode, challenge.spans))))
        async with connection.stream(vocabulary, 900) as opened:
            await play(opened, vocabulary, challenge.contexts, ledger)


def main():
    parser = workload.flags(__doc__, workload.MODELS[:1], rounds=3)
    parser.add_argument("--only", choices=["starts", "memory"])
    flags = parser.parse_args()
    if sys.platform != "linux":
        raise SystemExit("This benchmark reads peak memory from /proc, so it needs Linux.")
    parts = [partial(part, flags=flags) for part in (starts, memory) if flags.only in (None, part.__name__)]
    print(f"{machine()}; {flags.rounds} rounds")
    with processes.scratch_home():
        rows = (row for name in flags.models for part in parts for row in part(name))
        print_table(["Model", "Measure", "Against", "That takes", "Server", "Ratio"], rows)


if __name__ == "__main__":
    main()
