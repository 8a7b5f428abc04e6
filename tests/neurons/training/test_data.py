import math

import pytest
import torch

from neurons.config.common import Compute
from neurons.config.train import TrainSettings
from neurons.model.transformers.loading import load_pretrained
from neurons.training.data import TrainingText
from neurons.training.losses import batches, total_loss
from tests import tiny
from tests.chats import TEMPLATES, answer_bits, chat_model, conversations, up_to_each_answer, write_chats
from tests.learners import sections, write_records
from tests.plain import Direct
from utils.jobs import finish


def prepare(model, *paths, **settings):
    network, tokenizer = load_pretrained(str(model), Compute(device="cpu"))
    data = finish(TrainingText(*sections(TrainSettings, paths, **settings)).prepare(network, tokenizer))
    return data, network, tokenizer


def targets(rows, tokenizer):
    return tokenizer.decode(token for row in rows for token in row.tokens[row.scored])


def test_every_token_of_plain_text_but_the_first_is_a_target_once(model, text):
    data, _, tokenizer = prepare(model, text, block_size=32)
    assert targets(data.training, tokenizer) == text.read_text().strip()[1:]
    assert max(len(row.tokens) for row in data.training) == 33


def test_an_epoch_holds_every_row_once_and_the_next_has_another_order(model, text):
    rows = prepare(model, text, block_size=32)[0].training
    first, second = (
        [row.tokens.tolist() for start in range(0, 31, 4) for row in rows.shuffled(5, epoch, start, 4)]
        for epoch in (0, 1)
    )
    assert sorted(first) == sorted(second) == sorted(row.tokens.tolist() for row in rows)
    assert first != second


def test_records_take_loss_on_the_response_and_its_end_only(model, text, tmp_path):
    pairs = [("2 + 2?", " four"), ("x" * 300 + "newest", " kept"), ("long", " " + "y" * 299), ("silent", "")]
    path = write_records(tmp_path / "r.jsonl", [{"prompt": p, "response": r} for p, r in pairs])
    data, _, tokenizer = prepare(model, path, text, block_size=32)
    rows = list(data.training)
    assert targets(rows, tokenizer) == " four kept " + "y" * 299 + text.read_text().strip()[1:]
    assert (rows[0].tokens[-1], rows[0].scored[-1]) == (tokenizer.eos, True)
    assert tokenizer.decode(rows[1].tokens) == ("x" * 300 + "newest kept")[-128:]
    assert data.skipped_documents == 1


def test_a_question_file_trains_on_the_right_choice_beside_other_text(model, text, tmp_path):
    path = write_records(
        tmp_path / "q.jsonl", [{"question": "Sky?", "choices": ["red", "blue"], "answer": "B"}]
    )
    data, _, tokenizer = prepare(model, path, text)
    last = list(data.training)[-1]
    assert (tokenizer.decode(last.tokens), targets([last], tokenizer)) == ("Sky?\nAnswer: blue", " blue")
    assert data.training.documents == 21


def test_the_split_is_by_document_and_copies_stay_together(model, tmp_path):
    path = write_records(
        tmp_path / "r.jsonl", [{"prompt": "n:", "response": f" {n % 50}"} for n in range(100)]
    )
    data, _, tokenizer = prepare(model, path, validation_split=0.2)
    training, held = (targets(rows, tokenizer).split() for rows in (data.training, data.validation))
    assert (len(training), len(held)) == (80, 20)
    assert set(training).isdisjoint(held)


def test_validation_rows_caps_the_held_out_text(model, text):
    assert len(prepare(model, text, block_size=8, validation_split=0.5, validation_rows=3)[0].validation) == 3


@pytest.mark.parametrize("make", [tiny.tiny_gpt2, tiny.tiny_opt, tiny.tiny_sentencepiece, tiny.tiny_biogpt])
def test_a_ragged_batchs_loss_is_that_of_transformers_on_each_record_alone(make, tmp_path):
    pairs = [
        ("The capital of France is", " Paris"),
        ("Name two of the cities in the north:", " Lille, Paris"),
    ]
    path = write_records(tmp_path / "r.jsonl", [{"prompt": p, "response": r} for p, r in pairs])
    data, network, tokenizer = prepare(make(tmp_path / "model"), path)
    expected = 0
    for prompt, response in pairs:
        given, whole = ([*tokenizer.bos, *tokenizer.encode(part)] for part in (prompt, prompt + response))
        ids = torch.tensor([[*whole, tokenizer.eos]])
        labels = ids.clone()
        labels[:, : len(given)] = -100
        expected += network(ids, labels=labels).loss.item() * (ids.shape[1] - len(given))
    (batch,) = batches(data.training, 512)
    assert total_loss(network, batch).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", TEMPLATES)
def test_a_conversation_takes_its_loss_on_the_tokens_that_a_ranking_charges_for(family, tmp_path):
    name, chats = chat_model(tmp_path / "model", family), conversations(4, turns=[1, 3])
    data, _, _ = prepare(name, write_chats(tmp_path / "chats.jsonl", [each[1:] for each in chats]))
    direct, nats = Direct(str(name)), 0
    for row in data.training:
        nats += direct.nats(row.tokens.tolist())[row.scored[1:]].sum()
    charged = sum(answer_bits(direct, each) for chat in chats for each in up_to_each_answer(chat[1:]))
    assert nats / math.log(2) == pytest.approx(charged, rel=1e-5)
