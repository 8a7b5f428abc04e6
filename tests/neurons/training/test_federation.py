"""Participants as separate processes on loopback, with the environment that torchrun gives them."""

import contextlib
import shutil
import signal

import pytest

from tests.learners import (
    NUMBERS,
    background,
    free_port,
    read_log,
    read_weights,
    train,
    train_line,
    write_records,
    write_text,
)


def outcomes(tmp_path, lines, signals=(None, None)):
    """Each participant's exit code and output."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": len(lines)}
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                background(tmp_path / f"{n}.log", line, signals[n], RANK=n, LOCAL_RANK=n, **place)
            )
            for n, line in enumerate(lines)
        ]
        for process in processes:
            process.join(120)
    return [(process.exitcode, (tmp_path / f"{n}.log").read_text()) for n, process in enumerate(processes)]


def federate(tmp_path, lines, code=0):
    results = outcomes(tmp_path, lines)
    assert [result[0] for result in results] == [code] * len(lines), results
    return [result[1] for result in results]


@pytest.fixture
def texts(tmp_path):
    write_text(tmp_path / "0.txt", 20)
    write_text(tmp_path / "1.txt", 6, NUMBERS)
    return tmp_path / "{rank}.txt"


@pytest.mark.slow
def test_a_participant_with_only_empty_documents_neither_stalls_nor_dilutes(model, text, tmp_path):
    empty, out = write_records(tmp_path / "empty.jsonl", [{"text": ""}, {"text": " "}]), tmp_path / "out"
    settings = {"epochs": 2, "validation_split": 0.2}
    logs = federate(tmp_path, [train_line(model, path, out, **settings) for path in (text, empty)])
    train(model, text, tmp_path / "solo", **settings)
    assert read_weights(out) == read_weights(out / "participant-1") == read_weights(tmp_path / "solo")
    assert "No text to train on" in logs[1]


@pytest.mark.slow
def test_when_one_dies_the_rest_say_so_and_all_resume_from_the_last_round(model, texts, tmp_path):
    whole, cut = (
        [train_line(model, texts, tmp_path / name, epochs=4)] * 2 for name in ("w{rank}", "c{rank}")
    )
    federate(tmp_path, whole)
    code, said = outcomes(tmp_path, cut, [None, (8, signal.SIGKILL)])[0]  # in its third round of 3 steps
    assert code == 1
    assert "another participant has stopped" in said.splitlines()[-1]
    assert "Traceback" not in said
    assert all(", round 2" in said for said in federate(tmp_path, cut))
    for rank in (0, 1):
        assert read_weights(tmp_path / f"c{rank}") == read_weights(tmp_path / "w0")
        assert read_log(tmp_path / f"c{rank}") == read_log(tmp_path / f"w{rank}")


@pytest.mark.slow
def test_a_checkpoint_that_only_some_wrote_is_passed_over_and_a_lost_one_is_named(model, texts, tmp_path):
    def lines(epochs):
        return [train_line(model, texts, tmp_path / "out{rank}", epochs=epochs)] * 2

    federate(tmp_path, lines(2))
    shutil.copytree(tmp_path / "out0", tmp_path / "early0")
    shutil.copytree(tmp_path / "out1", tmp_path / "early1")
    federate(tmp_path, lines(3))
    expected = read_weights(tmp_path / "out0"), read_log(tmp_path / "out0")
    # As if participant 1 had been killed just before it saved round 3.
    shutil.copy(tmp_path / "early0/checkpoints/step-16.safetensors", tmp_path / "out0/checkpoints")
    shutil.rmtree(tmp_path / "out1")
    assert all("participant 1 lacks" in said for said in federate(tmp_path, lines(3), code=2))
    shutil.copytree(tmp_path / "early1", tmp_path / "out1", dirs_exist_ok=True)
    assert all(", round 2" in said for said in federate(tmp_path, lines(3)))
    assert (read_weights(tmp_path / "out1"), read_log(tmp_path / "out0")) == expected


@pytest.mark.slow
def test_participants_that_disagree_are_told_in_what(model, broken_model, texts, tmp_path):
    lines = [train_line(name, texts, tmp_path / "out") for name in (model, broken_model)]
    assert all("differ in MODEL" in said for said in federate(tmp_path, lines, code=2))
    lines = [train_line(model, texts, tmp_path / "out", epochs=epochs) for epochs in (1, 2)]
    assert all("differ in --train.epochs" in said for said in federate(tmp_path, lines, code=2))
