"""logitnet eval."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, ClassVar

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from neurons.config.common import JsonFlag, Logging, UserPath
from neurons.config.dataset import DomainDataset
from neurons.config.train import EvalNeuron
from neurons.corpus.questions import load_questions
from neurons.model.loading import load_model
from protocol.errors import InputError, QueryError
from utils.jobs import finish
from utils.log import printable
from utils.progress import ProgressBar
from utils.settings import Command

if TYPE_CHECKING:
    from neurons.scoring.evaluation import Total


class Eval(Command):
    """Measure a model: bits per byte on a corpus, or accuracy on multiple-choice questions."""

    positionals: ClassVar = {"MODEL": "neuron.model_name"}

    mcq: UserPath | None = None
    """A file or folder of multiple-choice questions, to answer in place of reading a corpus."""
    as_json: JsonFlag = False
    """Print JSON, with every document or question."""
    neuron: EvalNeuron
    dataset: DomainDataset
    logging: Logging

    def run(self) -> None:
        if self.mcq and (self.dataset.path or self.dataset.domains):
            flag = "--dataset.domains" if self.dataset.domains else "--dataset.path"
            raise InputError(f"give --mcq or {flag}, not both.")
        try:
            self._answer(self.mcq) if self.mcq else self._read()
        except QueryError as error:
            raise InputError(
                f"the model's predictions are not finite, or it failed: {error.detail}."
            ) from error

    def _read(self) -> None:
        from neurons.corpus.examples import Examples
        from neurons.scoring.evaluation import Total, totals

        corpora = {name: Examples(settings) for name, settings in self.dataset.by_domain().items()}
        model = load_model(self.neuron.model_name, self.neuron)
        sums = dict.fromkeys(corpora, Total())
        skipped = 0
        each: list[dict[str, object]] = []
        for name, documents in corpora.items():
            for cost in totals(model, documents):
                sums[name] += cost
                skipped += not cost.bytes
                if self.as_json:
                    each.append({"index": len(each), "domain": name or None, **cost.report()})
            if not sums[name].bytes:
                where = f"the domain {name}" if name else "--dataset.path"
                raise InputError(f"no document in {where} has anything to predict.")
        total = sum(sums.values(), Total())
        undeclared = model.tokenizer.vocabulary.undeclared_cut
        domains = sums if self.dataset.domains else {}
        if self.as_json:
            reports = {name: cost.report() for name, cost in domains.items()}
            self._print_json(
                **total.report(),
                skipped=skipped,
                template=model.tokenizer.chat.has_template,
                undeclared_cut=undeclared,
                domains=reports,
                documents=each,
            )
        else:
            _print_costs(
                total, domains, sum(map(len, corpora.values())), skipped, model.tokenizer.chat.has_template
            )
            if undeclared:
                print("It has no tokenizer.json, so as a server would, it pays for a cut by longest match.")

    def _answer(self, path: UserPath) -> None:
        from neurons.sampling.pools import distinct
        from neurons.scoring.questions import Answerer, accuracy

        questions = load_questions(path, self.dataset)
        asked = distinct(questions)
        answerer = Answerer(load_model(self.neuron.model_name, self.neuron), self.neuron.choices)
        method, scores, repeats = finish(answerer.method()), [], len(questions) - len(asked)
        with ProgressBar(len(asked)) as bar:
            for question in asked:
                scores += finish(answerer.scores([question.asked]))
                bar.update(len(scores), f"Question {len(scores):,}/{len(asked):,}")
        made = [(question, int(own.argmax())) for question, own in zip(asked, scores, strict=True)]
        names = sorted({question.subject for question in asked})
        subjects = {name: accuracy([pair for pair in made if pair[0].subject == name]) for name in names}
        if self.as_json:
            places = {id(question): at for at, question in enumerate(questions)}
            answers = [
                {
                    "index": places[id(each)],
                    "subject": each.subject,
                    "answer": each.answer,
                    "chosen": chosen,
                    "scores": own.tolist(),
                }
                for (each, chosen), own in zip(made, scores, strict=True)
            ]
            by_subject = {name: asdict(counts) for name, counts in subjects.items()}
            self._print_json(
                **asdict(accuracy(made)),
                choices=method,
                repeats=repeats,
                subjects=by_subject,
                answers=answers,
            )
            return
        table = _table("subject", "questions", "accuracy", "95% interval", "baseline")
        for name, counts in [*(subjects.items() if len(subjects) > 1 else []), ("all", accuracy(made))]:
            low, high = counts.interval
            cells = f"{counts.accuracy:.1%}", f"{low:.1%} – {high:.1%}", f"{counts.baseline:.1%}"
            table.add_row(Text(printable(name)), f"{counts.questions:,}", *cells)
        Console().print(table)
        print(f"Answered by {method}. The baseline always gives the commonest answer.")
        if repeats:
            print(f"Questions that repeat an earlier one, and are left out: {repeats:,}.")

    def _print_json(self, **report: object) -> None:
        print(json.dumps({"format": 1, "model": self.neuron.model_name, **report}, allow_nan=False))


def _print_costs(
    total: "Total", domains: dict[str, "Total"], documents: int, skipped: int, template: bool
) -> None:
    from protocol.vocab.segment import LACKING_BITS

    loss = "" if total.loss is None else f", {total.loss:.4f} nats a token"
    print(
        f"{total.bpb:.4f} bits per byte{loss}\n"
        f"Documents: {documents:,} ({skipped:,} with nothing to predict). "
        f"Bytes: {total.bytes:,}. Tokens: {total.tokens:,}."
    )
    if total.answers:
        print(f"Answers: {total.answers:,}, read with {'its' if template else 'no'} chat template.")
    if total.lacking:
        print(f"Bytes or ends of turns with no token, at {LACKING_BITS:g} bits each: {total.lacking:,}.")
    if domains:
        table = _table("domain", "bits per byte", "bytes", "tokens")
        for name, cost in domains.items():
            table.add_row(Text(printable(name)), f"{cost.bpb:.4f}", f"{cost.bytes:,}", f"{cost.tokens:,}")
        print()
        Console().print(table)


def _table(label: str, *figures: str) -> Table:
    columns = (Column(name, justify="right") for name in figures)
    return Table(Column(label, overflow="fold"), *columns, box=box.SIMPLE_HEAD, show_edge=False)
