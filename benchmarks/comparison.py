"""A result of logitnet compare, row by row against plain transformers with the weights in hand.

python -m benchmarks.comparison round MODEL FOLDER      make a copy with its layers rounded to 6 bits
python -m benchmarks.comparison recount RESULT MODEL... --text prose.txt      a model for each entrant
python -m benchmarks.comparison whitespace MODEL --text prose.txt      the gain from knowing how spans begin
python -m benchmarks.comparison watch      how often a watched interval misses
"""

import argparse

import numpy as np
import torch

from benchmarks.harness import data_file, print_table
from benchmarks.rounding import save_rounded
from neurons.compare import Result
from neurons.compare.verification import find_rows
from neurons.config.dataset import DomainDataset
from neurons.corpus.corpus import open_corpus
from neurons.corpus.document import CUT
from tests.plain import Direct
from tests.watching import SHAPES, watch


def rounded(options):
    save_rounded(options.model, 6, options.folder, embeddings=False)


def recount(options):
    result = Result.load(options.result)
    records = [row for challenge in result.challenges for row in challenge.rows]
    dataset = DomainDataset(domains=[f"text{at}={path}" for at, path in enumerate(options.text)])
    corpora = map(open_corpus, dataset.by_domain().values())
    texts = find_rows(records, (document.text for corpus in corpora for document in corpus))
    sizes, domains = np.array([row.span_bytes for row in records]), np.array([row.domain for row in records])

    def lines():
        for party, model in zip(result.terms.entrants, options.models, strict=True):
            paid = np.concatenate([each.scores[party.name].microbits for each in result.challenges]) / 1e6
            direct = Direct(model)
            exact = np.array([direct.bits(*map(bytes.decode, texts[row])) for row in records])
            for domain in result.terms.domains or [""]:
                known = (domains == domain) & ~np.isnan(exact)
                yield (
                    *(party.name, domain, f"{known.sum()} of {(domains == domain).sum()}"),
                    f"{exact[known].sum() / sizes[known].sum():.4f}",
                    f"{paid[known].sum() / exact[known].sum() - 1:+.4%}",
                    f"{np.abs(paid[known] / exact[known] - 1).max():.4%}",
                )

    print_table(
        ["entrant", "domain", "rows compared", "plain bpb", "difference", "in the worst row"], lines()
    )


@torch.inference_mode()
def whitespace(options):
    """A server that knows that a span begins with whitespace can give all its mass to such tokens."""
    direct, text = Direct(options.model), data_file(options.text).read_text()
    leads = torch.tensor(
        [direct.tokenizer.decode([token])[:1].isspace() for token in range(len(direct.tokenizer))]
    )
    gains = []
    for end in np.random.default_rng(0).integers(200, len(text) - 200, options.rows):
        ids = direct.tokenizer.encode(text[end - 128 : CUT.search(text, end).start()], return_tensors="pt")
        shares = direct.model(ids, logits_to_keep=1).logits[0, -1, : len(leads)].softmax(-1)
        gains.append(-shares[leads].sum().log2().item())
    mean, error = np.mean(gains), np.std(gains) / np.sqrt(len(gains))
    print(f"{mean:.2f} ± {2 * error:.2f} bits a row: {mean / 896:.5f} a byte at 896, {mean / 224:.5f} at 224")


def watched(options):
    lines = ((name, *(f"{share:.1%}" for share in watch(name, options.runs))) for name in SHAPES)
    print_table(["rows", "the interval ever misses", "equal models are better or worse"], lines)


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.comparison", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    jobs = parser.add_subparsers(required=True)
    for name, run, arguments in [
        ("round", rounded, {"model": {}, "folder": {}}),
        (
            "recount",
            recount,
            {"result": {}, "models": {"nargs": "+"}, "--text": {"nargs": "+", "required": True}},
        ),
        (
            "whitespace",
            whitespace,
            {"model": {}, "--text": {"default": "prose.txt"}, "--rows": {"type": int, "default": 100}},
        ),
        ("watch", watched, {"--runs": {"type": int, "default": 2_000}}),
    ]:
        job = jobs.add_parser(name)
        job.set_defaults(run=run)
        for argument, settings in arguments.items():
            job.add_argument(argument, **settings)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
