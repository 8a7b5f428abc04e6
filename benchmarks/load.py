"""A real server beside a busy process, under four validators, and under more than it can answer."""

import asyncio
import collections
import contextlib
import functools

from benchmarks import processes, workload
from benchmarks.caller import Caller
from benchmarks.harness import Spread, interleave, machine, print_table, ratio, timed
from neurons.scoring.retry import BusyRetry
from protocol import QueryError

SPIN = "print('ready', flush=True)\nwhile True: pass"
VALIDATORS, CROWD = 4, 8
TIGHT = 3  # the crowd's timeout, as a multiple of one stream alone


def beside_a_busy_process(work):
    def contender():
        with processes.python("-c", SPIN):
            return timed(work)()

    return contender


def kept_speed(work, rounds):
    seconds = interleave({"alone": timed(work), "beside": beside_a_busy_process(work)}, rounds)
    return ratio(seconds["alone"], seconds["beside"])


async def together(calls):
    return await asyncio.gather(*(call() for call in calls))


async def challenged_twice(caller, timeout):
    """How each challenge ended. A validator asks a busy server again for as long as its timeout."""
    endings = []
    for _ in range(2):
        retry = BusyRetry(timeout)
        while True:
            try:
                await caller.play(timeout)
                endings.append("finished")
            except QueryError as error:
                if await retry.waits_out(error):
                    continue
                endings.append(error.kind.value)
            break
    return endings


def served(name, flags):
    challenge = workload.Challenge.draw(flags.text)
    with processes.server(name) as server:
        callers = [asyncio.run(Caller(server.address, challenge).prepare()) for _ in range(CROWD)]

        def at_once(count):
            return lambda: asyncio.run(together([caller.play for caller in callers[:count]]))

        seconds = interleave({"one": timed(at_once(1)), "many": timed(at_once(VALIDATORS))}, flags.rounds)
        gain = ratio([VALIDATORS * one for one in seconds["one"]], seconds["many"])
        yield name, f"bytes a second for {VALIDATORS} validators, against one", gain
        yield name, "a server's speed beside a busy process", kept_speed(at_once(1), flags.rounds)

    timeout = TIGHT * Spread.of(seconds["one"]).median
    with processes.server(name) as server:  # a new one, which has seen no stream
        callers = [asyncio.run(Caller(server.address, challenge).prepare()) for _ in range(CROWD)]
        calls = [functools.partial(challenged_twice, caller, timeout) for caller in callers]
        endings = collections.Counter(ending for both in asyncio.run(together(calls)) for ending in both)
    counts = ", ".join(f"{count} {ending}" for ending, count in endings.most_common())
    yield name, f"{CROWD} validators twice, with a timeout of {timeout:.1f} s", counts


def local(name, flags):
    from neurons.config.common import Compute
    from neurons.engine.worker import Worker
    from neurons.model.loading import load_model
    from neurons.sampling.row import Row
    from neurons.scoring.bits import bits

    model = load_model(name, Compute(device="cpu"))
    challenge = workload.Challenge.draw(flags.text, 8, 128, 896)
    rows = list(map(Row, challenge.contexts, challenge.spans))
    with contextlib.ExitStack() as stack:
        worker = Worker()
        stack.callback(worker.stop)
        kept = kept_speed(lambda: worker.submit(bits(model, rows), 0).result(), flags.rounds)
    yield name, "a local compare's speed beside a busy process", kept


def main():
    flags = workload.flags(__doc__, workload.MODELS[2:], rounds=3).parse_args()
    print(f"{machine()}; {flags.rounds} rounds")
    with processes.scratch_home():
        rows = (row for part in (served, local) for name in flags.models for row in part(name, flags))
        print_table(["Model", "Measure", "Result"], rows)


if __name__ == "__main__":
    main()
