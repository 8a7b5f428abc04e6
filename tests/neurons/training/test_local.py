import threading

import numpy as np
import pytest
import torch

from neurons.config.common import Compute
from neurons.config.train import LocalTrain
from neurons.model.loading import load_model
from neurons.training import checkpoints
from neurons.training.local import LocalTrainer
from protocol.errors import InputError
from tests.learners import NUMBERS, sections, train, write_text
from tests.network import model_service

CPU = Compute(device="cpu", precision="float32")


def start(model, path, folder, **settings):
    """The job, and every model that has been served so far."""
    settings = {"block_size": 32, "learning_rate": 0.01, "round_iterations": 3} | settings
    served = [load_model(str(model), CPU)]
    trainer = LocalTrainer(str(model), CPU, *sections(LocalTrain, [path], **settings), folder)
    return trainer.job(served[0], served.append), served


def loss(served):
    return float(served.token_losses([[]], [served.tokenizer.encode("cat dog hen fox owl eel")])[0].mean())


@pytest.mark.slow
def test_a_better_copy_is_swapped_in_and_what_was_served_never_changes(model, text, tmp_path):
    job, served = start(model, text, tmp_path / "state", steps=9)
    when_swapped = {}
    for _ in job:
        assert torch.is_grad_enabled()  # no mode leaks into the queries between slices
        when_swapped.setdefault(len(served), loss(served[-1]))
    losses = [loss(each) for each in served]
    assert len(losses) == 4
    assert losses == list(when_swapped.values()) == sorted(losses, reverse=True)


async def test_an_open_stream_keeps_the_weights_that_it_began_with(model, text, tmp_path):
    job, served = start(model, text, tmp_path / "state", steps=3)
    list(job)
    with model_service(served[0]) as service:

        async def begin():
            stream = service.stream(["cat dog"], 1)
            await stream.start()
            return stream

        async def go_on(stream):
            return await stream.advance(np.array([220]), np.array([True]))

        before, spanning = await go_on(await begin()), await begin()
        service.swap(served[1])
        assert np.array_equal(await go_on(spanning), before)
        assert not np.array_equal(await go_on(await begin()), before)


def test_a_copy_that_is_worse_on_held_out_text_is_never_served_or_kept(model, text, tmp_path):
    digits = write_text(tmp_path / "digits.txt", 10, NUMBERS)
    train(model, digits, tmp_path / "counter", steps=20)  # so that learning words makes it forget
    job, served = start(tmp_path / "counter", text, tmp_path / "state", steps=9, validation_path=digits)
    list(job)
    assert len(served) == 1
    assert not (tmp_path / "state").exists()


@pytest.mark.slow
def test_the_gain_survives_a_restart_but_not_text_on_which_it_is_a_loss(model, text, tmp_path):
    job, served = start(model, text, tmp_path / "state", steps=9)
    list(job)
    job, again = start(model, text, tmp_path / "state", steps=9)
    list(job)
    assert [loss(each) for each in again] == [loss(served[0]), loss(served[-1])]

    digits = write_text(tmp_path / "digits.txt", 20, NUMBERS, length=2)
    results = []
    for folder in ("state", "new"):
        job, served = start(model, digits, tmp_path / folder, steps=3)
        list(job)
        results.append([loss(each) for each in served])
    assert results[0] == results[1]


def test_a_slow_disk_holds_up_no_query(model, text, tmp_path, monkeypatch):
    writing, written = threading.Event(), threading.Event()
    monkeypatch.setattr(checkpoints, "save", lambda *_: (writing.set(), written.wait(60)))
    job, served = start(model, text, tmp_path / "state", steps=3)
    while not writing.is_set():
        next(job)
    for _ in range(5):
        next(job)  # each returns to the server, with the write still under way
    assert len(served) == 1
    written.set()
    list(job)
    assert len(served) == 2


def test_training_that_diverges_ends_quietly(broken_model, model, text, tmp_path):
    trainer = LocalTrainer(str(broken_model), CPU, *sections(LocalTrain, [text]), tmp_path / "state")
    swapped = []
    list(trainer.job(load_model(str(model), CPU), swapped.append))
    assert swapped == []


def test_text_that_cannot_be_split_is_refused_before_the_server_starts(model, tmp_path):
    with pytest.raises(InputError, match="only one document"):
        start(model, write_text(tmp_path / "one.txt", 1), tmp_path / "state")
