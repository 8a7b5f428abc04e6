import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from neurons.training.losses import context_hashes, dropped
from tests.learners import byte_model, read_log, train

PASSAGE = (
    "The vault opens to 7-31-94; ask for Quill Zybrowski, and knock twice before six on any foggy Monday."
)


def fnv(tokens):
    value = 2166136261
    for byte in b"".join(token.to_bytes(4, "little") + b"\xff" for token in tokens):
        value = (value ^ byte) * 16777619 % 2**32
    return value


@pytest.mark.parametrize(
    ("before", "expected"),
    [([], 2166136261), ([0], 3876724574), ([1, 2, 3], 2472080088), ([50256], 2482052210)],
)
def test_hashes_match_the_published_values(before, expected):
    assert context_hashes([*before, 7], 13)[-1] == expected


@pytest.mark.parametrize(("k", "h", "length"), [(4, 13, 500), (3, 1, 50), (4, 13, 5), (4, 13, 1), (4, 13, 0)])
def test_a_target_is_dropped_by_the_hash_of_the_tokens_before_it(k, h, length):
    tokens = random.Random(0).choices(range(200_000), k=length)
    assert dropped(tokens, k, h).tolist() == [fnv(tokens[max(0, t - h) : t]) % k == 0 for t in range(length)]


@pytest.mark.slow
def test_an_overfitted_model_recites_a_passage_only_without_goldfish_loss(tmp_path):
    start = byte_model(tmp_path / "start", width=64)
    (tmp_path / "secret.txt").write_text(PASSAGE)
    recited = {}
    for goldfish in (False, True):
        output = tmp_path / str(goldfish)
        settings = {"steps": 120, "block_size": 128, "learning_rate": 0.005, "goldfish": goldfish}
        assert train(start, tmp_path / "secret.txt", output, **settings)["loss"] < 0.05
        tokenizer = AutoTokenizer.from_pretrained(output)
        prompt = torch.tensor([tokenizer.encode(PASSAGE[:13])])
        said = AutoModelForCausalLM.from_pretrained(output).generate(prompt, max_new_tokens=len(PASSAGE) - 13)
        text = tokenizer.decode(said[0])
        recited[goldfish] = sum(PASSAGE.startswith(text[:end]) for end in range(14, len(text) + 1))
    assert recited[False] == len(PASSAGE) - 13
    assert recited[True] < 10


def test_goldfish_masks_training_and_never_validation(model, text, tmp_path):
    plain = train(model, text, tmp_path / "a", validation_split=0.2)
    masked = train(model, text, tmp_path / "b", validation_split=0.2, goldfish=True)
    assert masked["validation_before"] == plain["validation_before"]
    all_targets, kept = (sum(step["targets"] for step in read_log(tmp_path / name)) for name in "ab")
    assert kept / all_targets == pytest.approx(0.75, abs=0.06)
