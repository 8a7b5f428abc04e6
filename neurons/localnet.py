"""Servers and a validator as child processes that never outlive their parent."""

import collections
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from loguru import logger

from utils.log import many
from utils.signals import PARENT_VARIABLE, STOP_SIGNALS

READY = b"Server ready"
ERROR = re.compile(rb'\S+ ERROR |\{.*"level": "ERROR"')  # the start of a line of either kind of log
POLL_SECONDS = 0.1
STOP_SECONDS = 20


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _spawn(program: str, flags: Sequence[str], threads: int, **options: Any) -> "subprocess.Popen[bytes]":
    # The settings are all in `flags`; left in the environment, one port would go to every child.
    environment = {
        k: v for k, v in os.environ.items() if k == "LOGITNET_HOME" or not k.startswith("LOGITNET_")
    }
    environment.setdefault("OMP_NUM_THREADS", str(threads))
    if sys.stderr.isatty():
        environment.setdefault("TQDM_POSITION", "-1")  # the hub's switch for download bars in a pipe
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "neurons.cli", program, *flags],
        stdin=subprocess.DEVNULL,
        env=environment | {PARENT_VARIABLE: str(os.getpid())},
        start_new_session=True,  # Ctrl-C reaches only the parent, which stops them in order
        **options,
    )


class _Server:
    """A child server. Once it is ready, only its errors are passed on: more would break up the table."""

    def __init__(self, model: str, flags: Sequence[str], threads: int, verbose: bool) -> None:
        self.model = model
        self.ready = False
        self.process = _spawn(
            "core_server", [f"--neuron.model_name={model}", *flags], threads, stderr=subprocess.PIPE
        )
        self._unshown: collections.deque[bytes] = collections.deque(maxlen=60)
        self._reader = threading.Thread(target=self._read, args=(verbose,), daemon=True)
        self._reader.start()

    def _read(self, verbose: bool) -> None:
        log, seen = self.process.stderr, b""
        assert log
        while not self.ready and (chunk := os.read(log.fileno(), 4096)):  # a download's bar ends no line
            _pass_on(chunk)
            seen = seen[-len(READY) :] + chunk
            self.ready = READY in seen
        for line in log:
            if verbose:
                _pass_on(line)
            elif ERROR.match(line):
                logger.error(f"The server for {self.model} logged: {line.decode(errors='replace').strip()}")
            else:
                self._unshown.append(line)

    def report_death(self) -> None:
        self._reader.join(5)
        _pass_on(b"".join(self._unshown))
        logger.error(f"The server for {self.model} {_ending(self.process.returncode)}")


def _pass_on(data: bytes) -> None:
    sys.stderr.buffer.write(data)
    sys.stderr.buffer.flush()


def _ending(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


def run_localnet(
    models: Sequence[str], server_flags: Sequence[str], validator_flags: Sequence[str], *, verbose: bool
) -> int:
    servers: list[_Server] = []
    validator = None
    try:
        logger.info(f"Starting {many(len(models), 'server')} on {many(cores(), 'core')}")
        threads = max(1, cores() // len(models))
        for model in models:
            servers.append(_Server(model, server_flags, threads, verbose))
        while not all(server.ready for server in servers):
            time.sleep(POLL_SECONDS)
            if dead := _bury(servers):
                return 2 if dead[0].process.returncode == 2 else 1
        validator = _spawn("core_validator", validator_flags, threads)
        while (code := validator.poll()) is None:
            time.sleep(POLL_SECONDS)
            if _bury(servers) and not servers:
                return 1
        if code not in (0, 2):  # with 2 it has named the mistake itself
            logger.error(f"The validator {_ending(code)}")
        return code if code >= 0 else 1
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        _stop([validator] if validator else [])  # first, so that its last weights find the servers there
        _stop([server.process for server in servers])


def _bury(servers: list[_Server]) -> list[_Server]:
    """Report the servers that have died, and take them off the list."""
    dead = [server for server in servers if server.process.poll() is not None]
    for server in dead:
        server.report_death()
        servers.remove(server)
    return dead


def _stop(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + STOP_SECONDS
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
