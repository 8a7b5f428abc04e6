import json
import signal

import pytest
import torch
from safetensors.torch import save_file

from neurons.training import checkpoints, loop
from neurons.training.output import claim
from tests.learners import (
    background,
    logitnet,
    read_log,
    read_weights,
    report,
    train,
    train_line,
    write_records,
    write_text,
)
from tests.support import shared


@pytest.mark.slow
def test_the_loss_curve_is_the_same_across_token_encodings(model, tmp_path):
    names = ["text", "tokens_uint16", "tokens_uint32", "tokens_int32", "tokens_int64", "tokens_bytes"]
    for name in names:
        report(
            *train_line(model, shared(f"data/mds/{name}"), tmp_path / name, steps=4),
            "--dataset.tokenizer=gpt2",
        )
    logs = [read_log(tmp_path / name) for name in names]
    assert len(logs[0]) == 4
    assert all(log == logs[0] for log in logs)
    train(model, shared("data/mds/text"), tmp_path / "other", seed=2, steps=4)
    assert read_log(tmp_path / "other") != logs[0]


@pytest.mark.slow
def test_a_run_that_is_killed_and_stopped_ends_as_one_that_was_not(model, text, tmp_path):
    settings = {"steps": 30, "checkpoint_every": 5, "validation_split": 0.2, "goldfish": True}
    whole, cut, log = tmp_path / "whole", tmp_path / "cut", tmp_path / "log"
    expected = train(model, text, whole, **settings)
    for step, number, code in ((12, signal.SIGKILL, -9), (23, signal.SIGTERM, 1)):
        with background(log, train_line(model, text, cut, **settings), (step, number)) as process:
            process.join()
        assert process.exitcode == code, log.read_text()
        assert not (cut / "config.json").exists()
    assert "Resuming after step 10," in log.read_text()
    assert "Stopped after step 23." in log.read_text()
    assert train(model, text, cut, seed=None, **settings) == expected | {"output": str(cut)}
    assert (cut / "loss.jsonl").read_text() == (whole / "loss.jsonl").read_text()
    assert read_weights(cut) == read_weights(whole)


def test_checkpoints_come_at_each_epochs_end_and_every_n_steps(model, text, tmp_path, monkeypatch):
    written, real = [], checkpoints.save
    monkeypatch.setattr(
        checkpoints, "save", lambda path, *rest: (written.append(path.stem), real(path, *rest))
    )
    train(model, text, tmp_path / "out", steps=18, checkpoint_every=5)
    assert written == [f"step-{step}" for step in (5, 8, 10, 15, 16, 18)]
    assert [path.name for path in tmp_path.glob("out/checkpoints/step*")] == ["step-18.safetensors"]


def test_a_finished_run_stays_as_it_is_and_can_be_made_longer(model, text, tmp_path):
    out = tmp_path / "out"
    first = train(model, text, out, steps=5, validation_split=0.2), read_log(out), read_weights(out)
    assert (train(model, text, out, steps=5, validation_split=0.2), read_log(out), read_weights(out)) == first
    train(model, text, out, steps=9, validation_split=0.2)
    assert [step["step"] for step in read_log(out)] == list(range(1, 10))
    assert read_log(out)[:5] == first[1]


def test_a_summary_never_holds_a_loss_on_other_text_or_of_older_weights(model, text, tmp_path):
    one, other = (write_text(tmp_path / f"{seed}.txt", 3, seed=seed) for seed in (1, 2))
    assert train(model, text, tmp_path / "out", steps=2, validation_path=one)["validation_before"]
    result = train(model, text, tmp_path / "out", steps=4, validation_path=other)
    assert (result["validation_before"], result["validation_after"] > 0) == (None, True)
    result = train(model, text, tmp_path / "out", steps=6, validation_path=other, validation_every=0)
    assert result["validation_after"] is None


def test_a_run_that_lacks_memory_says_so_and_resumes_with_smaller_batches(model, text, tmp_path, monkeypatch):
    train(model, text, tmp_path / "out", steps=2)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "total_loss", lambda *_, **__: torch.empty(1 << 60))
        code, _, err = logitnet(*train_line(model, text, tmp_path / "out", steps=4))
    assert (code, "out of memory. Lower --dataset.batch_size" in err.splitlines()[-1]) == (1, True)
    assert train(model, text, tmp_path / "out", steps=4, batch_size=2, accumulation=2)["steps"] == 4


def refusal(*args, **settings):
    code, _, err = logitnet(*train_line(*args, **settings))
    assert code == 2, err
    return err.splitlines()[-1]


@pytest.mark.slow
def test_a_different_run_never_resumes_or_replaces_an_earlier_one(model, text, tmp_path):
    out = tmp_path / "out"
    train(model, text, out)
    before = read_weights(out), read_log(out)
    assert "another --train.learning_rate" in refusal(model, text, out, learning_rate=0.5)
    assert "another --dataset.batch_size" in refusal(model, text, out, batch_size=3)
    assert "another --dataset.seed" in refusal(model, text, out, seed=2)
    assert "another training text" in refusal(model, write_text(tmp_path / "b.txt", 20, seed=9), out)
    assert "another MODEL" in refusal(out, text, out)
    assert "a run of 8 steps" in refusal(model, text, out, steps=2)
    assert (read_weights(out), read_log(out)) == before


def test_a_damaged_or_newer_checkpoint_is_refused_and_kept(model, text, tmp_path):
    train(model, text, tmp_path / "out")
    path = tmp_path / "out/checkpoints/step-8.safetensors"
    for content in (path.read_bytes()[:-10], b"garbage", b""):
        path.write_bytes(content)
        assert "is damaged" in refusal(model, text, tmp_path / "out")
        assert path.read_bytes() == content
    save_file({"x": torch.zeros(1)}, path, {"logitnet": json.dumps({"format": 2})})
    assert "newer logitnet" in refusal(model, text, tmp_path / "out")


def test_an_output_that_holds_other_things_or_is_in_use_is_refused(model, text, tmp_path):
    assert "holds other files" in refusal(model, text, model)
    assert "holds other files" in refusal(model, text, text)
    assert "cannot write" in refusal(model, text, text / "under")
    with claim(tmp_path / "busy"):
        assert "another process is training" in refusal(model, text, tmp_path / "busy")


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("some text", {"epochs": 1, "steps": 1}, "--train.epochs or --train.steps, not both"),
        ("some text", {"validation_split": 0.1, "validation_path": "x"}, "validation_path, not both"),
        ("some text", {"validation_every": 1}, "needs --train.validation_split"),
        ("some text", {"validation_rows": 1}, "needs --train.validation_split"),
        ("some text", {"validation_split": 1}, "less than 1"),
        ("some text", {"validation_path": "absent.txt"}, "absent.txt"),
        ("some text", {"goldfish_k": 3}, "without --train.goldfish"),
        ("some text\n\nsome text", {"validation_split": 0.5}, "only one document"),
        ("", {}, "no usable text"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_output(model, tmp_path, content, settings, message):
    (tmp_path / "t.txt").write_text(content)
    assert message in refusal(model, tmp_path / "t.txt", tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_held_out_text_with_nothing_to_predict_is_refused(model, text, tmp_path):
    held = write_records(tmp_path / "held.jsonl", [{"prompt": "two words", "response": ""}])
    assert "--train.validation_path has a" in refusal(model, text, tmp_path / "out", validation_path=held)


def test_a_runs_own_files_are_never_taken_for_its_text(model, text, tmp_path):
    train(model, tmp_path, tmp_path / "out", steps=2)
    assert train(model, tmp_path, tmp_path / "out", steps=4)["steps"] == 4


def test_validating_on_training_text_gets_a_warning(model, text, tmp_path):
    err = logitnet(*train_line(model, text, tmp_path / "out", steps=1, validation_path=text))[2]
    assert "20 of the validation documents are in the training text too" in err
