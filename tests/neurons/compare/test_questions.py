"""Quizzes of private servers: the right answers stay with the referee, and the replies are signed."""

import json
import math

import pytest

from neurons.compare import Result, Unsound, verify
from neurons.compare.result import signed_text
from neurons.compare.verification import check_result
from neurons.config.common import Compute, Wallet
from neurons.model.loading import load_model
from neurons.node.wallet import open_hotkey
from protocol.errors import InputError
from tests.learners import report, write_records
from tests.network import model_service
from tests.peers import Pupil
from tests.support import shared
from tests.tiny import tiny_gpt2
from tests.vendors import contest, vendors, write_sums, write_text


@pytest.fixture
def quiz(tmp_path):
    return write_sums(tmp_path / "quiz.jsonl")


def right(pupil):
    return [int(question.text.split()[2]) % 10 < pupil.knows for question in pupil.questions]


async def test_accuracies_and_their_gap_are_counted_from_signed_replies(quiz, tmp_path):
    good, poor = Pupil(9, "good"), Pupil(3, "poor")
    async with vendors(poor, good) as servers:
        result = await contest(servers, None, mcq=quiz)
    count, [pair] = len(good.questions), result.pairs
    assert good.questions == poor.questions and 128 <= count <= 200
    assert [(each.name, each.accuracy, each.bpb, each.signed) for each in result.entrants] == [
        (each.model, pytest.approx(sum(right(each)) / count), None, True) for each in (good, poor)
    ]
    assert pair.questions.gap == pytest.approx((sum(right(good)) - sum(right(poor))) / count)
    assert [each.verdict for each in (pair.questions, *pair.questions.subjects.values())] == ["better"] * 3
    assert str(result).startswith("good is best on these questions.")
    result.save(tmp_path / "result.json")
    assert verify(tmp_path / "result.json") == result
    assert "What is" not in (tmp_path / "result.json").read_text()

    def edited(edit):
        fields = json.loads((tmp_path / "result.json").read_text())
        edit(fields, fields["quizzes"][0])
        (tmp_path / "edited.json").write_text(json.dumps(fields))
        changed = Result.load(tmp_path / "edited.json")
        return changed.model_copy(
            update={"signature": open_hotkey(Wallet()).sign(signed_text(changed)).hex()}
        )

    for edit, reason in [
        (
            lambda _, quiz: quiz["questions"][0].update(answer=(quiz["questions"][0]["answer"] + 1) % 4),
            "quiz 1 is not what",
        ),
        (lambda _, quiz: quiz["sheets"]["good"]["shares"][0].reverse(), "quiz 1 is not what good signed"),
        (lambda _, quiz: quiz.update(salt="00"), "quiz 1 is not what"),
        (lambda _, quiz: quiz["sheets"].pop("poor"), "a quiz of poor is missing"),
        (lambda fields, _: fields["quizzes"].pop(0), "quiz 1 is missing"),
        (lambda fields, _: fields["entrants"][0].update(accuracy=1.0), "accuracy is 1.0"),
        (lambda fields, _: fields["pairs"][0]["questions"].update(verdict="level"), "questions.verdict"),
    ]:
        with pytest.raises(Unsound, match=reason):
            check_result(edited(edit))


async def test_one_position_is_at_chance_though_the_file_always_has_the_answer_there(tmp_path):
    quiz = write_sums(tmp_path / "quiz.jsonl", 800)
    async with vendors(Pupil(alter=lambda shares: [[1, 0, 0, 0]] * len(shares))) as servers:
        [alone] = (await contest(servers, None, mcq=quiz, dataset={"seed": 1})).entrants
    assert (alone.questions, alone.accuracy) == (800, pytest.approx(0.25, abs=0.05))


async def test_twins_that_always_agree_are_not_level_on_a_few_questions_and_are_told_how_many_more(quiz):
    async with vendors(Pupil(5, "a"), Pupil(5, "b")) as servers:
        result = await contest(servers, None, mcq=quiz)
    gap = result.pairs[0].questions
    assert (result.stopped, gap.gap, gap.gap_ci > 0.01, gap.verdict) == ("text", 0, True, "undecided")
    assert "more questions" in str(result)


async def test_a_question_is_spent_like_text_and_a_repeat_counts_once(quiz, tmp_path):
    quiz.write_text(quiz.read_text() * 2)
    async with vendors(Pupil()) as [server]:
        first = await contest([server], None, mcq=quiz, max_bytes=2_000)
        second = await contest([server], None, mcq=write_sums(tmp_path / "renamed.jsonl"))
        with pytest.raises(InputError, match=r"every question .* is spent"):
            await contest([server], None, mcq=quiz)
        asked = [question.text for question in server.service.questions]
        again = await contest([server], None, mcq=quiz, dataset={"reuse": True})
    assert (first.stopped, first.terms.quiz.repeats, second.stopped) == ("limit", 200, "text")
    assert len(asked) == len(set(asked)) == again.entrants[0].questions == 200


@pytest.mark.parametrize(
    ("alter", "failure"),
    [
        (lambda shares: [[math.nan] * 4, *shares[1:]], "nan: a reply to a question holds NaN"),
        (lambda shares: [shares[0][1:], *shares[1:]], "bad reply: the choices' shares"),
        (lambda shares: [[0] * 4, *shares[1:]], "bad reply: a reply to a question has no mass"),
        (lambda shares: [[-1, 1, 0, 0], *shares[1:]], "bad reply: a choice's share"),
    ],
)
async def test_a_bad_reply_is_a_named_failure_and_the_others_finish(quiz, alter, failure):
    async with vendors(Pupil(alter=alter, model="bad"), Pupil(9, "good"), Pupil(2, "poor")) as servers:
        result = await contest(servers, None, mcq=quiz)
    assert result.entrant("bad").failure.startswith(failure)
    assert result.pairs[0].questions.verdict == "better"
    check_result(result)


@pytest.mark.parametrize(("knows", "verdict"), [(10, "pass"), (2, "fail")])
@pytest.mark.slow
async def test_beside_text_a_gate_holds_accuracy_too(quiz, tmp_path, knows, verdict):
    async with vendors(Pupil(6, "base"), Pupil(knows, "candidate")) as servers:
        text = write_text(tmp_path / "text.txt")
        result = await contest(servers, text, mcq=quiz, baseline=servers[0].endpoint.address)
    assert [(each.model, each.verdict) for each in result.gate] == [("candidate", verdict)]
    assert result.pairs[0].gap == 0 or verdict == "fail"
    check_result(result)


@pytest.mark.slow
async def test_a_server_and_an_entrant_have_the_accuracy_that_eval_has(tmp_path):
    lines = shared("data/mmlu_medical.jsonl").read_text().splitlines()
    quiz, name = (
        write_records(tmp_path / "quiz.jsonl", map(json.loads, lines[:40])),
        str(tiny_gpt2(tmp_path / "m")),
    )
    with model_service(load_model(name, Compute())) as service:
        async with vendors(service) as [server]:
            result = await contest([server, name], None, mcq=quiz)
    measured = report("eval", name, "--mcq", quiz)
    assert [(each.choices, each.questions, each.accuracy) for each in result.entrants] == [
        ("cloze", 40, measured["accuracy"])
    ] * 2
    assert 0 < measured["accuracy"] < 1


async def test_a_quiz_that_lies_among_the_text_is_refused_before_its_answers_are_sent(tmp_path):
    (folder := tmp_path / "text").mkdir()
    write_text(folder / "text.txt")
    async with vendors(Pupil()) as [server]:
        with pytest.raises(InputError, match=r"quiz.jsonl is in the text too"):
            await contest([server], folder, mcq=write_sums(folder / "quiz.jsonl"))
    assert server.service.contexts == server.service.questions == []


async def test_choices_that_speak_of_others_keep_their_meaning(tmp_path):
    class First(Pupil):
        def _shares(self, text, choices):
            return [1, 0, 0, 0]

    lasts = ["None of the above", "Both A and B", "Vitamins A and B"]
    records = [
        {"question": f"Which, {at}?", "choices": ["x", "y", "z", lasts[at % 3]], "answer": "D"}
        for at in range(90)
    ]
    async with vendors(First()) as [server]:
        await contest([server], None, mcq=write_records(tmp_path / "quiz.jsonl", records))
    above, both, plain = (
        {each.choices for each in server.service.questions if last in each.choices} for last in lasts
    )
    assert {choices[3] for choices in above} == {lasts[0]} and len(above) > 1
    assert both == {("x", "y", "z", lasts[1])} and len({choices[3] for choices in plain}) > 1
