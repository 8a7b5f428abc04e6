"""The README's commands, run as written. Folders that bear the models' names hold tiny ones."""

import contextlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.peers import UNSEEN_TEXT
from tests.support import PYTHIA, ROOT, SMOLLM2, Process, run
from tests.tiny import tiny_gpt2

pytestmark = pytest.mark.slow

README = (ROOT / "README.md").read_text()
LINES = [
    shlex.split(line, comments=True)
    for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
    for line in block.splitlines()
    if line != ". .venv/bin/activate"
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readme")
    for seed, name in enumerate([SMOLLM2, "gpt2", "distilgpt2", PYTHIA]):
        tiny_gpt2(folder / name, seed=seed)
    (folder / "docs").mkdir()
    (folder / "docs/page.md").write_text(UNSEEN_TEXT[:10_000])
    return folder


@pytest.fixture(autouse=True)
def short_rows(home, monkeypatch):
    for name in ("STREAM_CONTEXT_BYTES", "STREAM_SPAN_BYTES"):
        monkeypatch.setenv(f"LOGITNET_{name}", "64")


def test_the_demo_ends_by_itself_with_a_champion(folder):
    assert LINES[:2] == [["./run", "demo"], ["./run", "test"]]
    stamp = ROOT / ".venv/installed-dev"
    if Path(sys.prefix) != ROOT / ".venv" or not stamp.exists():
        pytest.skip("these tests were not started by ./run test, so ./run demo would install first")
    result = subprocess.run([ROOT / "run", "demo"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "http://127.0.0.1:" in result.stderr
    table = result.stdout.rpartition("Step ")[2].splitlines()
    assert table[0] == "5, rule stream"
    assert [row.split()[-1] for row in table[2:5]] == ["ok"] * 3
    assert sum("*" in row for row in table[2:5]) == 1
    assert max(map(len, table[:5])) <= 80


def test_every_other_command_works_in_the_order_given(folder, tmp_path):
    with contextlib.ExitStack() as stack:
        neurons = {}
        for line in LINES[2:]:
            if line[0].startswith("core_"):
                neuron = neurons[line[0]] = stack.enter_context(
                    Process(tmp_path / line[0], *line, cwd=folder)
                )
                neuron.wait_for("ready" if line[0] == "core_server" else "Step 1")
                continue
            if line[1] == "localnet":
                # Other tests' servers may hold the first port.
                address = re.search(r"address (\S+),", neurons["core_server"].output)[1]
                (script,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
                printed = subprocess.check_output(
                    [sys.executable, "-c", script.replace("127.0.0.1:8091", address)]
                )
                assert printed.count(b"), (") == 4
                assert [neuron.stop() for neuron in neurons.values()] == [0, 0]
            result = run(*line, cwd=folder)
            assert result.returncode == 0, (line, result.stdout, result.stderr)
            assert result.stdout.strip(), line


def test_every_link_in_the_manual_leads_somewhere():
    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = (
                re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                if anchor and target.exists()
                else []
            )
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
