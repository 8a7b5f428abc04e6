"""`logitnet data inspect` and `logitnet data prepare`."""

import json
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar

from neurons.config.common import JsonFlag, Logging, UserPath
from neurons.config.dataset import Dataset, TokenEncoding
from neurons.config.validator import ValidatorSettings
from neurons.corpus.copies import as_given
from neurons.corpus.sources import by_surprise
from neurons.corpus.tokens import NOTE, codec_for, load_codec
from neurons.sampling.filling import RowRequest
from protocol.errors import InputError
from utils.log import many, printable
from utils.settings import Command

if TYPE_CHECKING:
    from neurons.corpus.corpus import Corpus

MAX_LISTED_FILES = 10


class Inspect(ValidatorSettings):
    """Show what a corpus holds, and how long it will last a validator.

    It takes a validator's flags and settings file, for the size of a step.
    """

    positionals: ClassVar[dict[str, str]] = {"PATH": "dataset.path"}

    as_json: JsonFlag = False
    """Print the report as JSON."""

    def run(self) -> None:
        from neurons.corpus.corpus import Corpus, open_corpus

        corpora = {name: open_corpus(dataset) for name, dataset in self.dataset.by_domain().items()}
        parts = {source: part for corpus in corpora.values() for source, part in corpus.parts.items()}
        read = {source.path for source in parts}
        skipped = {
            p: why for corpus in corpora.values() for p, why in corpus.skipped.items() if p not in read
        }
        origins = (origin for corpus in corpora.values() for origin in corpus.origins)
        whole = Corpus(parts, skipped, origins)
        report = self._report(whole)
        domains = {name: self._report(corpus, len(corpora)) for name, corpus in corpora.items() if name}
        if domains:  # rows are dealt evenly, so the text lasts as long as the shortest
            shortest = min(domains.values(), key=lambda domain: domain["steps_by_peers"][1])
            report |= {key: shortest[key] for key in ("steps", "steps_by_peers")}
        if self.as_json:
            print(json.dumps({"format": 1, **report, "domains": domains}, indent=1))
            return
        lines = []
        for name, domain in domains.items():
            lines += [name, *_lines(corpora[name].describe(), domain, "  "), ""]
        lines += ["All domains", *_lines({}, report, "  ")] if domains else _lines(whole.describe(), report)
        print("\n".join(map(printable, lines)))

    def _report(self, corpus: "Corpus", domains: int = 1) -> dict[str, Any]:
        from neurons.sampling import survey

        named, standard = self.dataset.tokenizer, load_codec(None)
        first = next(iter(corpus.parts)).path
        codec = codec_for(first, None) if not named and (first / NOTE).is_file() else load_codec(named)
        count, sizes = survey.count_tokens(corpus, codec), survey.document_sizes(corpus)
        standard_count = count if codec.digest == standard.digest else survey.count_tokens(corpus, standard)
        whole = Counter[int]() if self.dataset.as_text else survey.document_sizes(corpus, prompted=True)

        def steps(peers: int) -> int:
            token_bytes = corpus.bytes / standard_count.tokens
            return int(
                domains * survey.count_steps(sizes, whole, RowRequest.for_step(self, peers), token_bytes)
            )

        topk = self.nucleus.topk
        return {
            "sources": len(corpus.parts),
            "origins": list(map(asdict, corpus.origins)),
            "files": [str(as_given(source.path)) for source in corpus.parts],
            "fields": corpus.fields,
            "begins": corpus.describe()["Begins"],
            "documents": len(corpus),
            "conversations": corpus.conversations,
            "unanswered_conversations": corpus.unanswered,
            "bytes": corpus.bytes,
            "tokens": count.tokens,
            "tokens_exact": count.exact,
            "tokenizer": codec.name,
            "document_bytes": survey.spread(sizes),
            "skipped": corpus.short_documents,
            "first_skipped": corpus.first_short,
            "skipped_files": [
                {"path": str(path), "reason": why} for path, why in by_surprise(corpus.skipped)
            ],
            "steps": steps(topk),
            "steps_by_peers": {peers: steps(peers) for peers in sorted({1, min(5, topk), topk})},
        }


def _lines(read: dict[str, str], report: dict[str, Any], indent: str = "") -> list[str]:
    """`read` is empty for the total of several domains, which have each said what they read and skipped."""
    files, about = report["skipped_files"], "" if report["tokens_exact"] else "about "
    skipped = [f"{file['path']}: {file['reason']}" for file in files[:MAX_LISTED_FILES]]
    if len(files) > MAX_LISTED_FILES:
        skipped.append(f"and {many(len(files) - MAX_LISTED_FILES, 'more file')}; --json lists them")
    if short := report["skipped"]:
        skipped.insert(0, f"{many(short, 'document')} under two tokens, first at {report['first_skipped']}")
    documents = [f"{report['documents']:,} in {many(report['sources'], 'source')}"]
    if report["conversations"]:
        documents.append(many(report["conversations"], "conversation"))
    if unanswered := report["unanswered_conversations"]:
        documents[-1] += f", of which {unanswered:,} with no assistant's turn will not be scored"
    sections = {
        **{heading: [line] for heading, line in read.items()},
        "Documents": documents,
        "Bytes": [f"{report['bytes']:,}"],
        "Tokens": [f"{about}{report['tokens']:,} ({report['tokenizer']})"],
        "Lengths": [
            ", ".join(f"{name} {size:,}" for name, size in report["document_bytes"].items()) + " bytes"
        ],
        "Skipped": (skipped or ["nothing"]) if read else [],
        "Validator": [
            f"{'about' if steps else 'under'} {many(steps or 1, 'step')} with {many(peers, 'peer')}"
            for peers, steps in report["steps_by_peers"].items()
        ],
    }
    return [
        f"{indent}{'' if at else name:<11}{line}"
        for name, lines in sections.items()
        for at, line in enumerate(lines)
    ]


class Prepare(Command):
    """Tokenise a corpus into MDS shards.

    --dataset.tokenizer chooses the tokenizer, which is recorded beside the shards.
    """

    positionals: ClassVar[dict[str, str]] = {"SRC": "dataset.path", "OUT": "output"}

    dataset: Dataset
    logging: Logging
    output: UserPath
    """A new or empty folder for the shards."""
    encoding: TokenEncoding = "uint32"
    """The integers that hold the ids. uint16 halves the size, for up to 65,536 tokens."""
    as_json: JsonFlag = False
    """Print the summary as JSON."""

    def run(self) -> None:
        from neurons.corpus.prepare import prepare

        if not self.dataset.path:
            raise InputError("SRC is required.")
        try:
            done = prepare(self.dataset, self.output, self.encoding)
        except KeyboardInterrupt:
            raise InterruptedError(
                f"stopped before the end, so nothing was written to {self.output}."
            ) from None
        if self.as_json:
            print(json.dumps({"format": 1} | asdict(done), indent=1))
            return
        short = f" ({done.short_documents:,} under two tokens)" if done.short_documents else ""
        what = f"{many(done.documents, 'document')}{short} and {done.tokens:,} tokens of {done.tokenizer}"
        shards = f"{many(done.shards, 'shard')}, {done.shard_bytes:,} bytes as {done.encoding}"
        print(printable(f"Wrote {what} to {self.output}: {shards}."))
