import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from neurons.scoring.questions import wilson
from tests.learners import logitnet, report, train, write_records
from tests.support import DISTILGPT2
from tests.texts import QUESTIONS


def direct(name):
    """The log-probability of each token after a prompt, from transformers alone."""
    network = AutoModelForCausalLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def log_probabilities(prompt, continuation):
        given, target = tokenizer.encode(prompt), tokenizer.encode(continuation)
        logits = network(torch.tensor([given + target]), logits_to_keep=len(target) + 1).logits[0, :-1]
        return logits.log_softmax(-1)[range(len(target)), target]

    return log_probabilities


def test_bits_per_byte_are_those_of_transformers_and_null_for_a_short_document(model, tmp_path):
    texts = ["naïve 地球 🙂", "", "a", "the second document"]
    plain = write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    pairs = write_records(tmp_path / "b.jsonl", [{"prompt": "2 + 2 is", "response": " four"}])
    result = report("eval", model, "--dataset.path", plain, pairs)
    score = direct(model)
    parts = [("<|endoftext|>", texts[0]), ("<|endoftext|>", texts[3]), ("2 + 2 is", " four")]
    bits = [-score(*part).sum().item() / math.log(2) for part in parts]
    sizes = [len(text.encode()) for _, text in parts]
    first, second, third = (pytest.approx(cost / size) for cost, size in zip(bits, sizes, strict=True))
    assert [entry["bpb"] for entry in result["documents"]] == [first, None, None, second, third]
    assert (result["bpb"], result["skipped"]) == (pytest.approx(sum(bits) / sum(sizes)), 2)
    assert logitnet("eval", model, "--dataset.path", plain, pairs)[1].startswith(f"{result['bpb']:.4f} bits")


def test_a_document_longer_than_the_window_is_charged_in_full(model, tmp_path):
    (tmp_path / "long.txt").write_text("word " * 199 + "words")
    result = report("eval", model, "--dataset.path", tmp_path / "long.txt")
    assert (result["bytes"], result["tokens"]) == (1000, 1000)
    assert result["bpb"] == pytest.approx(math.log2(257), abs=0.2)  # the model is untrained


@pytest.mark.slow
def test_real_questions_are_scored_as_transformers_scores_them(tmp_path):
    sample = QUESTIONS
    result = report("eval", DISTILGPT2, "--mcq", write_records(tmp_path / "sample.jsonl", sample))
    score, correct = direct(DISTILGPT2), 0
    for question, answer in zip(sample, result["answers"], strict=True):
        prompt = question["question"].strip() + "\nAnswer:"
        scores = [score(prompt, f" {choice.strip()}").mean().item() for choice in question["choices"]]
        assert answer["scores"] == pytest.approx(scores, abs=1e-3)
        assert answer["chosen"] == scores.index(max(scores))
        correct += "ABCD"[answer["chosen"]] == question["answer"]
    assert result["accuracy"] == correct / len(sample)


@pytest.mark.slow
def test_training_on_questions_raises_accuracy_which_is_shown_by_subject(model, tmp_path):
    rows = [("[red]x", 0), ("[red]x", 0), ("[red]x", 1), ("y", 1)]
    questions = [
        {"subject": subject, "question": f"Pick {number % 4}", "choices": ["no", "no", "no"], "answer": at}
        for number, (subject, at) in enumerate(rows + rows[:2])
    ]
    for question in questions:
        question["choices"][question["answer"]] = "yes"
    (path := tmp_path / "quiz").mkdir()
    (path / "README.md").write_text("Four questions.")
    (path / "dataset_info.json").write_text('{"version": 3}')
    train(model, write_records(path / "q.jsonl", questions), tmp_path / "out", steps=20)
    before, result = (report("eval", name, "--mcq", path) for name in (model, tmp_path / "out"))
    assert (before["accuracy"], result["accuracy"]) == (0, 1)
    assert (result["baseline"], result["repeats"]) == (0.5, 2)
    assert {name: part["baseline"] for name, part in result["subjects"].items()} == {"[red]x": 2 / 3, "y": 1}
    table = [line.split() for line in logitnet("eval", tmp_path / "out", "--mcq", path)[1].splitlines()]
    assert ["[red]x", "3", "100.0%", "43.9%", "–", "100.0%", "66.7%"] in table


def test_the_intervals_ends_are_where_the_score_test_just_rejects():
    for end in wilson(81, 263):
        assert abs(81 / 263 - end) / math.sqrt(end * (1 - end) / 263) == pytest.approx(1.96, abs=1e-3)


def test_mistakes_are_named(model, broken_model, text, tmp_path):
    (tmp_path / "none.jsonl").write_text("")
    for args, message in [
        ((broken_model, "--dataset.path", text), "not finite"),
        ((model, "--mcq", text, "--dataset.path", text), "not both"),
        ((model, "--mcq", text), "not a file of records"),
        ((model, "--mcq", tmp_path / "none.jsonl"), "holds no questions"),
    ]:
        code, _, err = logitnet("eval", *args)
        assert (code, message in err) == (2, True), err


def test_each_domain_gets_the_figures_that_it_gets_alone(model, text, tmp_path):
    other = write_records(tmp_path / "b.jsonl", [{"text": "1 2 3 4"}, {"text": ""}])
    domains = ["--dataset.domains", f"words={text}", f"numbers={other}"]
    result = report("eval", model, *domains)
    for name, path in (("words", text), ("numbers", other)):
        alone = report("eval", model, "--dataset.path", path)
        assert result["domains"][name] == {key: alone[key] for key in result["domains"][name]}
    assert result["bpb"] == pytest.approx(report("eval", model, "--dataset.path", text, other)["bpb"])
    assert [entry["domain"] for entry in result["documents"]] == ["words"] * 20 + ["numbers"] * 2
    table = [line.split() for line in logitnet("eval", model, *domains)[1].splitlines()]
    assert ["numbers", f"{alone['bpb']:.4f}", "7", "7"] in table
    (tmp_path / "none.txt").write_text("")
    code, _, err = logitnet("eval", model, *domains, f"empty={tmp_path / 'none.txt'}")
    assert code == 2 and "none.txt" in err
