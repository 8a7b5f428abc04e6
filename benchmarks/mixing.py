"""The loss of `logitnet query`'s mix of servers, beside that of each server alone."""

import argparse

import numpy as np

from benchmarks.harness import data_file, print_table
from neurons.config.common import Compute
from neurons.model.loading import load_model
from neurons.scoring import credit
from neurons.scoring.topk_losses import next_probabilities
from neurons.server.responder import Responder
from protocol.client import mix
from protocol.synapse import Query
from protocol.vocab.standard import standard_vocabulary
from tests.support import DISTILGPT2, GPT2, PYTHIA
from utils.jobs import finish

HELD = 8
RANKING_ROWS, RANKING_TOKENS = 24, 64


def spread(tokens, rows, length):
    starts = np.linspace(0, len(tokens) - length, rows).astype(int)
    return tokens[starts[:, None] + np.arange(length)]


def ranking_loss(model, rows):
    """Nats per standard token, with the text in the model's own tokens, as the stream rule has it."""
    own = [model.tokenizer.encode_bytes(standard_vocabulary().decode(row)) for row in rows]
    return (
        np.concatenate(model.token_losses([row[:1] for row in own], [row[1:] for row in own])).sum()
        / rows.size
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[GPT2, DISTILGPT2, PYTHIA])
    parser.add_argument("--text", type=data_file, default="prose.txt")
    parser.add_argument("--rows", type=int, default=768)
    parser.add_argument("--tokens", type=int, default=24, help="in each row's context")
    args = parser.parse_args()
    # One half sets the weights, and the other is scored.
    ranking, scored = np.array_split(np.array(standard_vocabulary().encode(args.text.read_text())), 2)
    sent, held = np.split(spread(scored, args.rows, args.tokens + HELD), [args.tokens], axis=1)
    batches = np.array_split(np.arange(args.rows), -(-args.rows // 128))
    values, replies = {}, {}
    for name in args.models:
        model = load_model(name, Compute())
        values[name] = credit.value(ranking_loss(model, spread(ranking, RANKING_ROWS, RANKING_TOKENS)))
        responder = Responder(model)
        replies[name] = [finish(responder.forward(Query(sent[batch]))).next for batch in batches]
    champion = max(values, key=values.get)
    weights = credit.blend({name: float(name == champion) for name in values}, values, 0.5)

    def losses(shares):
        mixes = (
            mix([replies[name][at] for name in shares], list(shares.values())) for at in range(len(batches))
        )
        return -np.log(
            np.hstack([next_probabilities(m, held[b])[0] for m, b in zip(mixes, batches, strict=True)])
        )

    results = {f"{name} alone (weight {weights[name]:.2f})": losses({name: 1}) for name in args.models}
    best = min(results.values(), key=np.mean)
    results |= {"mix, by weight": losses(weights), "mix, as equals": losses(dict.fromkeys(weights, 1))}
    print_table(
        ["Answer", "nvLoss, nats", "Less the best single peer's, ± 95%"],
        (
            [
                name,
                f"{loss.mean():.3f}",
                f"{gap.mean():+.3f} ± {1.96 * gap.std(ddof=1) / len(gap) ** 0.5:.3f}",
            ]
            for name, loss in results.items()
            for gap in [loss - best]
        ),
    )


if __name__ == "__main__":
    main()
