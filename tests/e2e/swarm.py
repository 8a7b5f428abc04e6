"""The real commands, run on separate machines, and what can be seen of them from outside."""

import contextlib
import json
import os
import time

import psutil

from protocol.network.metagraph import build_metagraph
from protocol.registry.sqlite import SqliteRegistry
from tests.support import Process, wait_for
from utils.signals import PARENT_VARIABLE


class Swarm(contextlib.ExitStack):
    """Each machine works in its own folder, which holds its home and its copy of every file."""

    def __init__(self, machines, root):
        super().__init__()
        self.machines, self.root = machines, root
        self.join = ["--network.charter", "charter.json", "--registry.lifetime", 12]
        self.running, self._started, self._descendants = {}, [], []
        self.callback(self._check_that_none_is_left)

    def __exit__(self, *error):
        for process in self._started:  # all at once; leaving the stack then waits for each
            self._note_descendants(process)
            process.popen.terminate()
        return super().__exit__(*error)

    def start(self, name, program, *args):
        folder = self.root / name
        folder.mkdir(exist_ok=True)
        own = {"LOGITNET_HOME": folder / "home", "HF_HUB_OFFLINE": "1", PARENT_VARIABLE: str(os.getpid())}
        options = {"prefix": self.machines.prefix(name), "env": os.environ | own, "cwd": folder}
        self._started.append(Process(folder / f"{len(self._started)}.log", program, *args, **options))
        return self.enter_context(self._started[-1])

    def run(self, name, program, *args):
        process = self.start(name, program, *args)
        assert process.popen.wait(180) == 0, process.output
        return process.output

    def neuron(self, name, program, *args):
        listen = "--registry.ip", self.machines.ips[name], "--registry.port", 0
        self.running[name] = self.start(name, program, *args, *listen, *self.join)
        return self.running[name]

    def kill(self, name):
        process = self.running.pop(name)
        self._note_descendants(process)
        process.popen.kill()
        process.popen.wait()

    def report(self, validator):
        """Its peers, by the name of their machine."""
        with contextlib.suppress(FileNotFoundError):
            peers = json.loads((self.root / validator / "report.json").read_text())["peers"]
            return {peer["model"]: peer for peer in peers}
        return {}

    def ranking_goes_on(self, validators, servers):
        """Wait until each validator has asked each server twice more, and ranks it."""
        before = {name: self.report(name) for name in validators}

        def ranked(validator, server):
            assert self.running[validator].popen.poll() is None, self.running[validator].output
            old, new = before[validator].get(server, {"updates": 0}), self.report(validator).get(server)
            return new and new["status"] == "ok" and new["weight"] and new["updates"] >= old["updates"] + 2

        wait_for(lambda: all(ranked(validator, server) for validator in validators for server in servers))

    def metagraph(self, name):
        """What the neuron on that machine computes, from the records that it holds."""
        [path] = (self.root / name).glob("home/registry/*/mirror.sqlite")
        with SqliteRegistry(path, path.parent.name, needs_work=True) as mirror:
            return build_metagraph(mirror.snapshot(), time.time())

    def _note_descendants(self, process):
        if process.popen.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._descendants += psutil.Process(process.popen.pid).children(recursive=True)

    def _check_that_none_is_left(self):
        def lives(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            return False

        try:
            wait_for(lambda: not any(map(lives, self._descendants)), 20)
        finally:
            for process in filter(lives, self._descendants):
                process.kill()
