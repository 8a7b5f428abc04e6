"""The registry across machines: a local mirror, which a DHT peer in a child process keeps in step.

Reads never wait for the network, so a partition only makes the mirror grow old.
"""

import contextlib
import importlib.util
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from protocol.errors import InputError
from protocol.network.charter import Charter
from protocol.network.metagraph import Snapshot
from protocol.registry.base import Registry, RegistryError, parse, slot
from protocol.registry.sqlite import SqliteRegistry

START_SECONDS = 180
PUBLISH_SECONDS = 30
STOP_SECONDS = 6
RESTART_SECONDS = 2


@dataclass(frozen=True)
class PeerSettings:
    urls: list[str]  # peers to join through
    contacts: str  # the file of peers met before
    sync_seconds: float
    visitor: bool = False  # a command that reads or publishes, and leaves
    listen: str = ""  # a multiaddress; empty for a peer that only dials out, and serves nobody
    announce: str = ""
    identity: str = ""  # the file of the key that its address names
    network: str = ""  # both empty for a bootstrap peer that has no charter
    mirror: str = ""


def _event(line: bytes) -> tuple[str, Any] | None:
    """None for a line of hivemind's own log, which shares the pipe and may quote a stranger."""
    try:
        told = json.loads(line)
        return told["event"], told["value"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


class PeerProcess:
    """The process of `peer.py`. It is started again if it dies, and leaves no daemon behind."""

    def __init__(self, settings: PeerSettings) -> None:
        if not importlib.util.find_spec("hivemind"):
            raise InputError("a DHT needs hivemind. Add the extra, in logitnet's folder: ./run install swarm")
        self._settings = settings
        self._events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._joined, self._up = False, threading.Event()
        self._child = self._spawn()
        self._watcher = threading.Thread(target=self._watch, name="dht", daemon=True)
        self._watcher.start()
        try:
            self.urls: list[str] = self._next_event(START_SECONDS)
        except BaseException:
            self.close(patience=0)
            raise

    def publish(self, slot: str) -> None:
        """A neuron does not wait, since its peer keeps trying. A visitor will be gone, so it must."""
        with self._lock, contextlib.suppress(OSError, ValueError):  # a restarted peer reads the mirror
            assert self._child.stdin
            self._child.stdin.write(f"{slot}\n".encode())
        if self._settings.visitor and not self._next_event(PUBLISH_SECONDS):
            raise RegistryError("no DHT peer answered, so nothing was published.")

    def close(self, patience: float = STOP_SECONDS) -> None:
        if self._joined and not self._settings.visitor:
            self._up.wait(patience)  # one that has just died passes the last records on when it joins again
        with self._lock:
            self._closing.set()
            assert self._child.stdin
            self._child.stdin.close()
        self._watcher.join(patience)
        if self._watcher.is_alive():
            self._kill_group()
            self._watcher.join()

    def _next_event(self, seconds: float) -> Any:
        try:
            event, value = self._events.get(timeout=seconds)
        except queue.Empty:
            raise RegistryError(f"this machine's DHT peer gave no answer in {seconds} s.") from None
        if event in ("bad input", "failed"):
            raise InputError(value) if event == "bad input" else RegistryError(value)
        return value

    def _spawn(self) -> "subprocess.Popen[bytes]":
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "protocol.registry.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C must not end it before the neuron has withdrawn
        )
        assert child.stdin
        child.stdin.write(json.dumps(asdict(self._settings)).encode() + b"\n")
        os.set_blocking(child.stdin.fileno(), False)
        return child

    def _watch(self) -> None:
        while True:
            reason = self._relay()
            self._up.clear()
            self._kill_group()  # the daemon, if the peer was killed
            self._child.wait()
            if not self._joined or self._settings.visitor:
                self._events.put(("failed", f"this machine's DHT peer stopped: {reason}"))
                return
            if not self._closing.is_set():
                logger.warning(f"This machine's DHT peer stopped, and starts again: {reason}")
            if not self._restart():
                return

    def _restart(self) -> bool:
        """Try until a new child runs; false if the registry is closed first."""
        while True:
            self._closing.wait(RESTART_SECONDS)
            with self._lock, logger.catch(message="Cannot start this machine's DHT peer, and will try again"):
                if self._closing.is_set():
                    return False
                assert self._child.stdin
                self._child.stdin.close()
                self._child = self._spawn()
                return True

    def _relay(self) -> str:
        """Pass on the child's events until it ends, and give its last words."""
        last = "no reason given"
        assert self._child.stdout
        with self._child.stdout as lines:
            for line in lines:
                if not (told := _event(line)):
                    last = line.decode(errors="replace").strip()
                    logger.debug(f"hivemind: {last}")
                    continue
                event, value = told
                if event in ("info", "warning"):
                    logger.log(event.upper(), value)
                elif not self._joined or self._settings.visitor:  # someone waits for it
                    self._events.put((event, value))
                if event == "joined":
                    self._joined = True
                    self._up.set()
                last = value if event in ("bad input", "failed") else last
        return last

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)


class DhtRegistry(Registry):
    needs_work = True

    def __init__(self, charter: Charter, settings: PeerSettings) -> None:
        self.network = charter.network
        self._mirror = SqliteRegistry(Path(settings.mirror), self.network, needs_work=True)
        try:
            self._mirror.put(charter.encode())
            self.peer = PeerProcess(settings)
        except BaseException:
            self._mirror.close()
            raise

    def put(self, data: bytes) -> bool:
        if stored := self._mirror.put(data):
            self.peer.publish(slot(parse(data)))
        return stored

    def snapshot(self) -> Snapshot:
        return self._mirror.snapshot()

    def close(self) -> None:
        self.peer.close()
        self._mirror.close()
