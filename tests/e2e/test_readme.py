"""The commands of the README and the buyer's page, as written. Folders named as the models hold tiny ones."""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chats import chat_model
from tests.learners import logitnet
from tests.peers import UNSEEN_TEXT
from tests.support import PYTHIA, ROOT, SMOLLM2, SMOLLM2_INSTRUCT, Process, run
from tests.tiny import tiny_gpt2

pytestmark = pytest.mark.slow

README, COMPARE = ((ROOT / name).read_text() for name in ("README.md", "docs/compare.md"))


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.replace("\\\n", ""), re.DOTALL)
    lines = (line for block in blocks for line in block.strip().splitlines())
    return [shlex.split(line, comments=True) for line in lines if line != ". .venv/bin/activate"]


def script(page):
    [found] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readme")
    for seed, name in enumerate([SMOLLM2, "gpt2", "distilgpt2", PYTHIA]):
        tiny_gpt2(folder / name, seed=seed)
    for name, family in [(SMOLLM2_INSTRUCT, "llama3"), (SMOLLM2_INSTRUCT.replace("135", "360"), "qwen3")]:
        chat_model(folder / name, family)
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "docs").mkdir()
    (folder / "docs/page.md").write_text(UNSEEN_TEXT[:20_000])
    return folder


@pytest.fixture(autouse=True)
def short_rows(home, monkeypatch):
    for name in ("STREAM_CONTEXT_BYTES", "STREAM_SPAN_BYTES"):
        monkeypatch.setenv(f"LOGITNET_{name}", "64")


def test_the_demo_ends_by_itself_with_a_champion(folder):
    assert [line for line in commands(README) if line[0] == "./run"] == [["./run", "demo"], ["./run", "test"]]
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
        for line in (line for line in commands(README) if line[0] != "./run"):
            if line[0].startswith("core_"):
                neuron = neurons[line[0]] = stack.enter_context(
                    Process(tmp_path / line[0], *line, cwd=folder)
                )
                neuron.wait_for("ready" if line[0] == "core_server" else "Step 1")
                continue
            if line[1] == "localnet":
                # Other tests' servers may hold the first port.
                address = re.search(r"address (\S+),", neurons["core_server"].output)[1]
                printed = subprocess.check_output(
                    [sys.executable, "-c", script(README).replace("127.0.0.1:8091", address)]
                )
                assert printed.count(b"), (") == 4
                assert [neuron.stop() for neuron in neurons.values()] == [0, 0]
            result = run(*line, cwd=folder)
            assert result.returncode == 0, (line, result.stdout, result.stderr)
            assert result.stdout.strip(), line


def test_the_buyers_page_works_as_written(folder, monkeypatch):
    """The steps between a buyer and a vendor are run by test_relay, on three machines."""
    monkeypatch.chdir(folder)
    lines = commands(re.sub(r"## The buyer and the vendor.*?\n## ", "", COMPARE, flags=re.DOTALL))
    assert len(lines) == 4
    for program, *line in lines:
        code, out, err = logitnet(*line)
        failed_gate = "--compare.baseline" in line and "The gate passes" not in out
        assert (program, code, "There is no verdict" in out) == ("logitnet", int(failed_gate), False), err
    assert (
        "answers" in (folder / "result.html").read_text()
        and "Where they differ" in (folder / "where.html").read_text()
    )
    exec(script(COMPARE), {})
    assert "Sound:" in logitnet("verify", "result.json")[1]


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
