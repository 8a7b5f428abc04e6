"""The order in which the worker runs slices."""

import threading

import pytest
from loguru import logger

from neurons.engine.worker import Worker
from utils.jobs import once


@pytest.fixture
def worker():
    worker = Worker()
    yield worker
    worker.stop()


def slices(log, name, count):
    try:
        for _ in range(count):
            log.append(name)
            yield
    finally:
        log.append(name.upper())


def run_together(worker, jobs):
    gate = threading.Event()
    worker.submit(once(gate.wait), 99)
    futures = [worker.submit(job, stake) for job, stake in jobs]
    gate.set()
    for future in futures:
        future.result()


def test_more_stake_goes_first_and_equal_stakes_take_turns(worker):
    log = []
    run_together(
        worker, [(slices(log, name, 2), stake) for name, stake in zip("abcd", (0, 1, 1, 7), strict=True)]
    )
    assert "".join(log) == "ddDbcbcBCaaA"


def test_work_whose_caller_has_gone_is_dropped(worker):
    log = []
    future = worker.submit(slices(log, "a", 10**9), 1)
    while not log:
        worker.submit(once(int), 1).result()
    future.cancel()
    worker.submit(once(int), 0).result()
    assert log[-1] == "A"


def test_a_jobs_error_goes_to_its_caller_alone(worker):
    with pytest.raises(ZeroDivisionError):
        worker.submit(once(lambda: 1 / 0), 1).result()
    assert worker.submit(once(lambda: 7), 1).result() == 7


def test_the_error_of_a_job_that_nobody_waits_for_is_logged(worker):
    said = []
    sink = logger.add(said.append, level="ERROR")
    worker.post(once(int), 1)
    worker.post(once(lambda: 1 / 0), 1)
    worker.submit(once(int), 1).result()
    logger.remove(sink)
    assert len(said) == 1 and "ZeroDivisionError" in said[0]


def test_idle_work_waits_for_queries(worker):
    log, gate, done = [], threading.Event(), threading.Event()
    worker.submit(once(gate.wait), 1)
    worker.when_idle(once(lambda: (log.append("idle"), done.set())))
    worker.submit(slices(log, "q", 2), 0)
    gate.set()
    assert done.wait(60)
    assert log == ["q", "q", "Q", "idle"]
