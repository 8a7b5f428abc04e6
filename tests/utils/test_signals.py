import signal
import sys

import pytest

from tests.support import Process, run, wait_for

# As torch's own import does, this one aborts the process if an exception is raised within it.
FRAGILE = """
import os, pathlib, time
try:
    print("importing", flush=True)
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
except BaseException:
    os.abort()
"""
MAIN = """
import os, signal, sys, time
from utils.signals import stoppable

def work():
    import fragile
    print("imported", flush=True)
    time.sleep(300)

def setitimer(which, seconds, real=signal.setitimer):
    if seconds:
        os.write(1, b"waiting ")
    return real(which, seconds)

signal.setitimer = setitimer
sys.exit(stoppable("it", work, serves=False))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_waits_for_an_import_to_end(tmp_path, number):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    with Process(tmp_path / "log", sys.executable, "-c", MAIN, cwd=tmp_path) as command:
        command.wait_for("importing").popen.send_signal(number)
        command.wait_for("waiting")
        (tmp_path / "go").touch()
        assert command.popen.wait(60) == 1
    assert "it: stopped before it had finished." in command.output


def test_ctrl_c_again_stops_an_import_that_never_ends(tmp_path):
    (tmp_path / "fragile.py").write_text("import time\nprint('importing', flush=True)\ntime.sleep(300)")
    with Process(tmp_path / "log", sys.executable, "-c", MAIN, cwd=tmp_path) as command:
        command.wait_for("importing")
        wait_for(lambda: command.popen.send_signal(signal.SIGINT) or "it: stopped" in command.output)
    assert "imported" not in command.output


def test_signals_are_handled_before_any_library_is_imported():
    code = "import sys; known = set(sys.modules); import neurons.cli; print(*set(sys.modules) - known)"
    loaded = {name.partition(".")[0] for name in run(sys.executable, "-c", code).stdout.split()}
    assert loaded - sys.stdlib_module_names == {"neurons", "protocol", "utils"}


@pytest.mark.slow
def test_a_model_file_that_is_slow_to_load_is_stopped_at_once(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('loading', flush=True)\ntime.sleep(300)")
    with Process(tmp_path / "log", "logitnet", "check", f"{tmp_path}/slow.py:Model") as check:
        assert check.wait_for("loading").stop() == 1
