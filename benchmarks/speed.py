"""The server against plain transformers in float32, from request to serialised reply."""

from functools import partial

import numpy as np
import torch
from loguru import logger

from benchmarks import baseline, workload
from benchmarks.harness import Spread, interleave, machine, print_table, ratio, timed
from neurons.config.common import Compute
from neurons.model.language_model import finish
from neurons.model.loading import load_model, load_pretrained
from neurons.server.responder import Responder
from protocol import codec
from protocol.synapse import DEFAULT_LM_TOPK, DEFAULT_NEXT_TOPK, Query


def answer(forward, request):
    return codec.encode_reply(forward(codec.decode_query(request)))


def compare(name, flags):
    plain, tokenizer = load_pretrained(name, Compute(device="cpu"))
    responder = Responder(load_model(name, Compute(device="cpu", precision=flags.precision)))
    tokens = workload.token_rows(flags.text)
    challenge = workload.Challenge.draw(flags.text)
    targets = challenge.targets(tokenizer.encode)
    nats = {}

    def stream(side, opened):
        nats[side] = workload.play(opened(challenge.contexts), targets, tokenizer.vocabulary.width).sum()

    def queries(query):
        forwards = (
            partial(baseline.forward, plain, tokenizer),
            lambda query: finish(responder.forward(query)),
        )
        return [partial(answer, forward, codec.encode_query(query)) for forward in forwards]

    races = {
        "TextCausalLMNext": queries(Query(tokens, DEFAULT_NEXT_TOPK, 0)),
        "TextCausalLM": queries(Query(tokens, 0, DEFAULT_LM_TOPK)),
        "TextCausalLMStream": [
            partial(stream, "plain", partial(baseline.Stream, plain, tokenizer)),
            partial(stream, "tuned", lambda contexts: finish(responder.open_stream(contexts))),
        ],
    }
    for synapse, (theirs, ours) in races.items():
        seconds = interleave({"plain": timed(theirs), "tuned": timed(ours)}, flags.rounds)
        medians = [f"{Spread.of(seconds[side]).median:.2f}" for side in ("plain", "tuned")]
        yield name, synapse, *medians, ratio(seconds["plain"], seconds["tuned"])
    lost = (nats["tuned"] - nats["plain"]) / np.sum([len(target) for target in targets])
    yield name, f"{responder.model.precision}: {lost:+.5f} nats a token", "", "", ""


def main():
    parser = workload.flags(__doc__)
    parser.add_argument("--precision", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    flags = parser.parse_args()
    logger.remove()
    torch.set_num_threads(flags.threads)
    print(f"{machine()}; {flags.threads} threads, {flags.rounds} rounds")
    header = ["Model", "Synapse", "Baseline, s", "Server, s", "Times as fast"]
    print_table(header, (row for name in flags.models for row in compare(name, flags)))


if __name__ == "__main__":
    main()
