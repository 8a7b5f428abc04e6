"""Training for a ranking on conversations, and that ranking, as processes."""

import json

import pytest

from tests.chats import chat_model, conversations, write_chats
from tests.learners import train
from tests.support import run

pytestmark = pytest.mark.slow


def test_a_model_tuned_on_like_conversations_outranks_its_base_and_their_duel_is_decided(tmp_path):
    base, tuned = chat_model(tmp_path / "base", "qwen3"), tmp_path / "tuned"
    train(base, write_chats(tmp_path / "lessons.jsonl", conversations(200, seed=1)), tuned, steps=40)
    exam = write_chats(tmp_path / "exam.jsonl", conversations(600, seed=2))
    flags = [
        f"--dataset.path={exam}",
        f"--stream.reference={base}",
        f"--report.path={tmp_path / 'report.json'}",
    ]
    for models, steps in ([base], 5), ([base, tuned], 11):  # so that the base holds the title first
        done = run(
            "logitnet", "localnet", *models, *flags, "--neuron.synapses=stream", f"--neuron.max_steps={steps}"
        )
        assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    first, second = report["peers"]
    assert [(each["model"], each["status"]) for each in (first, second)] == [("tuned", "ok"), ("base", "ok")]
    assert first["champion"] and first["bpb"] + first["bpb_ci"] < second["bpb"] - second["bpb_ci"]
    assert second["bpb"] == pytest.approx(report["reference"]["bpb"], rel=1e-3)
    assert (first["duel"]["state"], first["duel"]["champion"]) == ("won", second["hotkey"])
