"""A server's answers to questions, as jobs that share its model's thread."""

from neurons.config.common import Compute
from neurons.model.loading import load_model
from neurons.scoring.questions import Answerer
from protocol.synapse import MAX_CHOICES, Asked
from tests.direct import byte_model


def test_a_slice_of_work_tokenizes_a_question_for_one_choice_at_most(tmp_path, monkeypatch):
    model, slices = load_model(str(byte_model(tmp_path / "model")), Compute()), [0]
    encode = model.tokenizer.encode

    def counted(text):
        slices[-1] += 1
        return encode(text)

    monkeypatch.setattr(model.tokenizer, "encode", counted)
    for _ in Answerer(model, "cloze").sheet([Asked("Which?", tuple(map(str, range(MAX_CHOICES))))]):
        slices.append(0)
    assert max(slices) == 2
