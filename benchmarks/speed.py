"""The server against plain transformers in float32, from request to serialised reply."""

import asyncio
from functools import partial

import numpy as np
import torch
from loguru import logger

from benchmarks import baseline, workload
from benchmarks.harness import Spread, interleave, machine, print_table, ratio, timed
from neurons.config.common import Compute
from neurons.model.cores import dismiss_team
from neurons.model.loading import load_model
from neurons.model.transformers.kernels import candidates
from neurons.model.transformers.layers import FastLinear
from neurons.model.transformers.loading import load_pretrained
from protocol.rpc import codec
from protocol.synapse import DEFAULT_LM_TOPK, DEFAULT_NEXT_TOPK, Query
from tests.direct import stream_nats
from tests.network import model_service
from utils.jobs import finish

PEAK_SIZE = 1_536


def answer(forward, request):
    return codec.encode_reply(forward(codec.decode_query(request)))


def peak_meter(precision):
    """A contender that gives the operations a second of the fastest kernel, on large square matrices."""
    square = torch.randn(PEAK_SIZE, PEAK_SIZE)
    kernels = candidates(square.device, precision)
    runs = [timed(partial(kernel.prepare(square, None), square)) for kernel in kernels]
    return lambda: 2 * PEAK_SIZE**3 / min(run() for run in runs * 2)


def operations(network, work):
    """Those that `work` does in linear layers. Columns that the server skips are not counted."""
    done = []

    def counted(multiply, outputs, x):
        done.append(2 * x.numel() * outputs)
        return multiply(x)

    modules = [module for module in [*network.model.modules(), network.head] if type(module) is FastLinear]
    kept = [module.multiply for module in modules]
    for module in modules:
        module.multiply = partial(counted, module.multiply, module.outputs)
    work()
    for module, multiply in zip(modules, kept, strict=True):
        module.multiply = multiply
    return sum(done)


def compare(name, flags, notes):
    with model_service(load_model(name, Compute(device="cpu", precision=flags.precision))) as service:
        yield from race(name, service, flags, notes)


def race(name, service, flags, notes):
    (plain, tokenizer), responder = load_pretrained(name, Compute(device="cpu")), service.responder
    tokens = workload.token_rows(flags.text)
    challenge = workload.Challenge.draw(flags.text)
    targets = challenge.targets(tokenizer.encode)
    nats, peaks = {}, []

    def stream(side, opened):
        dismiss_team()  # the server's worker has threads of its own
        played = stream_nats(opened(challenge.contexts), targets, tokenizer.vocabulary.width)
        nats[side] = sum(map(sum, asyncio.run(played)))

    def queries(query):
        forwards = (
            partial(baseline.forward, plain, tokenizer),
            lambda query: finish(responder.forward(query)),
        )
        return [partial(answer, forward, codec.encode_query(query)) for forward in forwards]

    races = {
        "next": ("TextCausalLMNext", *queries(Query(tokens, DEFAULT_NEXT_TOPK, 0))),
        "lm": ("TextCausalLM", *queries(Query(tokens, 0, DEFAULT_LM_TOPK))),
        "stream": (
            "TextCausalLMStream",
            partial(stream, "plain", partial(baseline.Stream, plain, tokenizer)),
            partial(stream, "tuned", lambda contexts: service.stream(contexts, 0)),
        ),
    }
    for synapse, theirs, ours in map(races.get, flags.synapses):
        done = operations(responder.model.runner, ours)
        contenders = {"plain": timed(theirs), "tuned": timed(ours), "peak": peak_meter(flags.precision)}
        found = interleave(contenders, flags.rounds)
        peaks += found["peak"]
        medians = [Spread.of(found[side]).median for side in ("plain", "tuned")]
        share = f"{done / medians[1] / max(found['peak']):.0%}"
        yield name, synapse, *(f"{s:.2f}" for s in medians), ratio(found["plain"], found["tuned"]), share
    notes.append(f"{name}: {responder.model.precision}; peak {max(peaks) / 1e9:.0f} GFLOP/s")
    if nats:
        lost = (nats["tuned"] - nats["plain"]) / np.sum([len(target) for target in targets])
        notes[-1] += f"; {lost:+.5f} nats a token against the baseline, over the stream's spans"


def main():
    parser = workload.flags(__doc__)
    synapses = ["next", "lm", "stream"]
    parser.add_argument("--synapses", nargs="+", default=synapses, choices=synapses)
    parser.add_argument("--precision", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
    flags = parser.parse_args()
    logger.remove()
    print(f"{machine()}; {flags.rounds} rounds")
    header = ["Model", "Synapse", "Baseline, s", "Server, s", "Times as fast", "Share of peak"]
    notes = []
    print_table(header, (row for name in flags.models for row in compare(name, flags, notes)))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
