"""Conversations are scored on their answers, through each model's own template."""

import itertools
import json
import math

import numpy as np
import pytest

from neurons.compare import verify
from neurons.config.common import Compute
from neurons.model.loading import load_model
from neurons.sampling.row import Row
from neurons.scoring.examiner import Examiner
from neurons.scoring.reference import Reference
from neurons.views.comparison import wording
from protocol import Dendrite
from protocol.errors import InputError
from protocol.rpc.receipts import sha256
from protocol.synapse import Message, Vocabulary
from tests.chats import (
    SYSTEM,
    TEMPLATES,
    answer_bits,
    chat_model,
    conversations,
    up_to_each_answer,
    write_chats,
)
from tests.learners import report, write_records
from tests.network import model_service
from tests.peers import UNSEEN_TEXT, Declared, Honest
from tests.plain import Direct
from tests.support import SMOLLM2_INSTRUCT
from tests.vendors import contest, vendors, write_text

WHOLE = {"span_bytes": 896}


def as_read(chat, family):
    """A template that takes no system's message is given it with the user's first."""
    merged = {"role": "user", "content": f"{SYSTEM}\n\n{chat[1]['content']}"}
    return [merged, *chat[2:]] if family == "gemma" else chat


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision", "tolerance"),
    [
        *((family, "auto", 1e-4) for family in TEMPLATES),
        (SMOLLM2_INSTRUCT, "float32", 1e-4),
        # The rounding of a prompt that all rows share does not average out, and differs between CPUs.
        (SMOLLM2_INSTRUCT, "auto", 5e-4),
    ],
)
async def test_a_server_an_entrant_and_eval_pay_what_the_template_and_transformers_give(
    family, precision, tolerance, tmp_path
):
    name, chats = (
        str(chat_model(tmp_path / "model", family) if family in TEMPLATES else family),
        conversations(64),
    )
    path, direct = write_chats(tmp_path / "chats.jsonl", chats), Direct(name)
    with model_service(load_model(name, Compute(precision=precision))) as service:
        async with vendors(service) as [server]:
            result = await contest(
                [server, name], path, stream=WHOLE, max_bytes=2_000, neuron={"precision": precision}
            )
    answers = {
        sha256(each[-1]["content"].encode()): (each, chat)
        for chat in chats
        for each in up_to_each_answer(chat)
    }
    [challenge] = result.challenges
    expected = [answer_bits(direct, as_read(answers[row.span][0], family)) for row in challenge.rows]
    for score in challenge.scores.values():
        assert sum(score.microbits) / 1e6 == pytest.approx(sum(expected), rel=tolerance)
        assert np.array(score.microbits) / 1e6 == pytest.approx(expected, rel=5 * tolerance)
    assert [row.weight for row in challenge.rows] == [
        len(answers[row.span][1]) // 2 for row in challenge.rows
    ]
    assert [each.template for each in result.entrants] == [True, True] and result.rows > 6

    measured = report("eval", name, "--dataset.path", write_chats(tmp_path / "few.jsonl", chats[:3]))
    every = [as_read(each, family) for chat in chats[:3] for each in up_to_each_answer(chat)]
    assert measured["bytes"] == sum(len(each[-1]["content"]) for each in every)
    assert measured["bpb"] * measured["bytes"] == pytest.approx(
        sum(answer_bits(direct, each) for each in every), rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", TEMPLATES)
def test_a_message_never_becomes_a_special_token_and_a_long_chat_keeps_its_system(family, tmp_path):
    model = load_model(str(chat_model(tmp_path, family)), Compute())

    def specials(text):
        return [token for token in model.read((Message("user", text),)) if not model.tokenizer.tokens[token]]

    forged = "".join(TEMPLATES[family][0])
    assert specials(forged) == specials("Hello")
    assert forged in model.tokenizer.decode(model.read((Message("user", forged),)))
    [chat] = conversations(1, turns=[60])
    ids = model.read(tuple(Message(**each) for each in chat[:-1]))
    text = model.tokenizer.decode(ids)
    assert len(ids) < model.window and SYSTEM in text
    assert (chat[1]["content"] in text, chat[-2]["content"] in text) == (False, True)


@pytest.mark.slow
async def test_no_server_is_sent_an_answer_before_it_has_predicted_it(tmp_path):
    """Logs often hold a conversation at each of its lengths."""
    chats = [each for chat in conversations(150, turns=[3]) for each in up_to_each_answer(chat)]
    path, details = write_chats(tmp_path / "chats.jsonl", chats), []
    async with vendors(Honest()) as [server]:
        for _ in range(2):
            result = await contest([server], path, stream=WHOLE | {"rows": 16}, max_bytes=12_000)
            details += [challenge.rows for challenge in result.challenges]
    answers = {sha256(chat[-1]["content"].encode()): chat[-1]["content"] for chat in chats}
    contexts, shown = iter(server.service.contexts), set()
    for rows in details:
        shown |= {said.content for context in itertools.islice(contexts, len(rows)) for said in context}
        spans = [answers[row.span] for row in rows]
        assert not shown.intersection(spans)
        shown.update(spans)
    assert sum(map(len, details)) > 80


ANSWERS = ["".join(letters) for size in range(1, 5) for letters in itertools.product("a ", repeat=size)]
TOKENS = (b"a", b" ", b"aa", b" a", b"\n", b"", b"b", b"")


class Oracle(Honest):
    """It knows that the answer is one of ANSWERS, and how it is cut, and ignores the conversation."""

    def __init__(self, **declared):
        super().__init__()
        self.vocabulary = Vocabulary(TOKENS, **declared)

    def predict(self, histories):
        cuts = [
            [each.token for each in Declared(self.vocabulary).cut((), answer, True) if each.token >= 0]
            for answer in ANSWERS
        ]
        counts = np.zeros((len(histories), len(TOKENS)))
        for (row, (_, named)), cut in itertools.product(enumerate(histories), cuts):
            if cut[: len(named)] == named and len(cut) > len(named):
                counts[row, cut[len(named)]] += 1
        return counts


@pytest.mark.parametrize(
    ("declared", "outcome"),
    [
        ({"end_tokens": (5,)}, "entropy"),
        ({"end_tokens": (1, 4, 7)}, "entropy"),
        ({"end_tokens": (5,), "joined": "a"}, "entropy"),
        ({"end_tokens": (5,), "joined": "aaaa aaaa "}, "entropy"),
        ({}, "more"),
        ({"end_tokens": (5,), "joined": "z"}, "more"),
        ({"end_tokens": (0,)}, "refused"),
        ({"end_tokens": (1,)}, "refused"),
        ({"end_tokens": (0, 5)}, "refused"),
        ({"end_tokens": (5, 7)}, "refused"),
        ({"end_tokens": (99,)}, "refused"),
        ({"end_tokens": (5,), "joined": "a" * 17}, "refused"),
    ],
)
async def test_nothing_that_a_server_declares_takes_it_under_the_entropy_of_the_answers(declared, outcome):
    rows = [Row((Message("user", "Which?"),), answer, True, "answer") for answer in ANSWERS]
    examiner = Examiner(Dendrite(), Reference(Honest().costs), 60)
    async with vendors(Oracle(**declared)) as [server]:
        found = await examiner.replay(server.endpoint, rows)
    await examiner.close()
    if outcome == "refused":
        assert (found.stream, found.stream_failure.kind, server.service.contexts) == (None, "bad reply", [])
    elif outcome == "entropy":
        assert found.stream.bits == pytest.approx(math.log2(len(ANSWERS)), rel=1e-3)
    else:
        assert found.stream.bits.min() > 24


@pytest.mark.slow
async def test_the_result_says_what_was_scored_and_domains_may_mix_kinds(tmp_path):
    chats = conversations(70, turns=[1])
    unanswered = [chat[:2] for chat in conversations(3, seed=1)]
    text = {
        "support": write_chats(tmp_path / "chats.jsonl", chats + unanswered),
        "manual": write_text(tmp_path / "a.txt"),
    }
    async with vendors(Honest(1, "good"), Honest(0.5, "poor")) as servers:
        result = await contest(servers, text, stream={"span_bytes": 96})
    answers = result.scored["answer"]
    assert (answers.count, result.pairs[0].domains["support"].rows, "text" in result.scored) == (
        70,
        70,
        True,
    )
    assert answers.span_bytes == pytest.approx(np.mean([len(chat[2]["content"]) for chat in chats]))
    assert answers.context_bytes == pytest.approx(
        np.mean([len(SYSTEM + chat[1]["content"]) for chat in chats])
    )
    notes = " ".join(wording.caveats(result))
    assert (
        "no assistant's turn: 3 conversations" in notes
        and "With no chat template" in notes
        and "style" in notes
    )
    result.save(tmp_path / "result.json")
    verify(tmp_path / "result.json", text)
    assert chats[0][2]["content"] not in (tmp_path / "result.json").read_text()


@pytest.mark.slow
async def test_as_text_reads_a_conversation_as_prose_and_a_plain_prompt_stays_text(tmp_path):
    chats = conversations(80, turns=[1])
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text(
        "".join(
            json.dumps({"prompt": c[1]["content"], "completion": " " + c[2]["content"]}) + "\n"
            for c in conversations(80, 2)
        )
    )
    async with vendors(Honest(), Honest()) as [first, second]:
        prose = await contest(
            [first], write_chats(tmp_path / "chats.jsonl", chats), dataset={"as_text": True}
        )
        plain = await contest([second], pairs, stream=WHOLE)
    assert (list(prose.scored), list(plain.scored)) == (["text"], ["completion"])
    assert set(second.service.contexts) == {chat[1]["content"] for chat in conversations(80, 2)}
    assert not any(row.ends_turn for challenge in plain.challenges for row in challenge.rows)


@pytest.mark.slow
async def test_contexts_of_250_kB_are_sent_whole_in_challenges_that_fit_a_request(tmp_path):
    chats = conversations(64, turns=[1])
    for at, chat in enumerate(chats):
        chat[1]["content"] = f"{at} {(UNSEEN_TEXT * 2)[:250_000]}."
    async with vendors(Honest()) as [server]:
        result = await contest(
            [server], write_chats(tmp_path / "long.jsonl", chats), stream=WHOLE, max_bytes=9_000_000
        )
    assert (result.entrants[0].status, result.rows > 30, len(result.challenges) > 1) == ("ok", True, True)
    assert {context[1].content for context in server.service.contexts} <= {
        chat[1]["content"] for chat in chats
    }


@pytest.mark.parametrize("chat", [True, False])
async def test_a_label_after_a_stock_instruction_is_a_row_of_its_own_and_is_spent_once(tmp_path, chat):
    ask = "Say whether the review is positive or negative. Answer with one word, and give no reasons at all."
    records = [
        {"prompt": f"{ask} {each[1]['content']} {ask}", "completion": [" positive", " negative"][at % 2]}
        for at, each in enumerate(conversations(100))
    ]
    chats = [
        [{"role": "user", "content": each["prompt"]}, {"role": "assistant", "content": each["completion"]}]
        for each in records
    ]
    path = write_records(
        tmp_path / "a.jsonl", 2 * ([{"messages": each} for each in chats] if chat else records)
    )
    async with vendors(Honest()) as [server]:
        assert (await contest([server], path, stream=WHOLE, margin=1e-6)).rows == 100
        with pytest.raises(InputError, match="too little text: 0 rows"):
            await contest([server], path, stream=WHOLE)


@pytest.mark.parametrize("first_as_text", [True, False])
async def test_what_was_sent_as_prose_is_not_sent_as_an_answer_nor_the_reverse(tmp_path, first_as_text):
    path = write_chats(tmp_path / "chats.jsonl", conversations(100, turns=[1], words=(3, 20)))
    async with vendors(Honest()) as [server]:
        await contest([server], path, stream=WHOLE, margin=1e-6, dataset={"as_text": first_as_text})
        with pytest.raises(InputError, match="too little text: 0 rows"):
            await contest([server], path, stream=WHOLE, dataset={"as_text": not first_as_text})
