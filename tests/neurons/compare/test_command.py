"""What `logitnet compare` prints, writes and exits with."""

import asyncio
import json
import signal
import sys

import pytest

from tests.learners import logitnet
from tests.peers import UNSEEN_TEXT, Honest, Librarian
from tests.support import Process, run
from tests.vendors import UNIFORM, entrant, vendors, write_text

ROWS = ["--stream.context_bytes=32", "--stream.span_bytes=64"]
# Under nohup, the tests would pass on their deafness.
HEARING_HANGUPS = (
    "import os, signal, sys; signal.signal(1, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)
PREDICTORS = f"""{UNIFORM}
class Ascii(Uniform):
    def predict(self, rows):
        return np.tile(np.repeat([0.0, -30.0], 128), (len(rows), 1))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(PREDICTORS)
    (tmp_path / "text.txt").write_bytes(UNSEEN_TEXT[:30_000].encode("ascii", "ignore"))


@pytest.mark.parametrize(
    ("baseline", "candidate", "flags", "verdict"),
    [
        ("Ascii", "Uniform", [], "fail"),
        ("Ascii", "Uniform", ["--compare.margin=1.1"], "pass"),
        ("Uniform", "Ascii", [], "pass"),
        ("Uniform", "Ascii", ["--compare.max_bytes=3000"], "undecided"),
    ],
)
def test_a_gate_exits_0_only_if_it_passes(baseline, candidate, flags, verdict):
    line = [
        f"m.py:{candidate}",
        f"--compare.baseline=m.py:{baseline}",
        "--dataset.path=text.txt",
        *ROWS,
        *flags,
    ]
    code, out, _ = logitnet("compare", *line, "--json")
    [gate] = json.loads(out)["gate"]
    assert (gate["model"], gate["verdict"], code) == (f"m.py:{candidate}", verdict, int(verdict != "pass"))


def test_a_baseline_needs_a_candidate_and_two_files_need_two_names():
    for flags, words in [
        (["--compare.baseline=./m.py:Ascii"], "other entrants"),
        (["--html=a", "--details=a"], "same file"),
    ]:
        code, _, err = logitnet("compare", "m.py:Ascii", "--dataset.path=text.txt", *flags)
        assert (code, words in err) == (2, True)


@pytest.mark.slow
async def test_details_name_the_document_that_an_entrant_has_seen_and_nothing_else_holds_text(tmp_path):
    (tmp_path / "docs").mkdir()
    files = [write_text(tmp_path / f"docs/{at}.txt", 3_000 * at, 3_000) for at in range(8)]
    async with vendors(Librarian([files[5].read_text()]), Honest(model="honest")) as servers:
        line = [
            "logitnet",
            "compare",
            *map(entrant, servers),
            "--dataset.path=docs",
            "--dataset.reuse",
            "--dataset.seed=1",
            *ROWS,
        ]
        done = await asyncio.to_thread(
            run, *line, "--details=rows.jsonl", "--html=private.html", "--output=result.json"
        )
        plain = await asyncio.to_thread(run, *line, "--html=public.html")
    assert (done.returncode, plain.returncode) == (0, 0), done.stderr
    result = json.loads((tmp_path / "result.json").read_text())
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert (
        all(row["text"] in (tmp_path / row["source"]).read_text() for row in rows)
        and len(rows) == result["rows"]
    )
    assert [row["bits"]["honest"] for row in rows] == [
        each / 1e6
        for challenge in result["challenges"]
        for each in challenge["scores"]["honest"]["microbits"]
    ]
    odd = [row["source"] for row in rows if row["standout"]]
    assert [each["standout_rows"] for each in result["entrants"]] == [len(odd), 0]
    assert len(odd) > 8 and odd.count("docs/5.txt") > 0.8 * len(odd)
    assert "as if it had seen them" in plain.stdout and "in docs/5.txt" in plain.stdout
    assert "docs/5.txt" in (tmp_path / "private.html").read_text()
    public = (tmp_path / "public.html").read_text() + (tmp_path / "result.json").read_text()
    assert "5.txt" not in public and not any(
        row["text"][:30] in public for row in rows if len(row["text"]) > 30
    )
    assert [(tmp_path / name).stat().st_mode & 0o077 for name in ("rows.jsonl", "private.html")] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGHUP"])
async def test_a_kill_leaves_a_result_that_verifies(name, tmp_path):
    def killed(server):
        flags = ["--dataset.path=text.txt", *ROWS, "--stream.rows=1", "--output=result.json"]
        line = ["logitnet", "compare", entrant(server), *flags]
        with Process(tmp_path / "log", *line, prefix=[sys.executable, "-c", HEARING_HANGUPS]) as buyer:
            buyer.wait_for(" 8 rows").popen.send_signal(getattr(signal, name))
            assert buyer.popen.wait(60) == -getattr(signal, name)

    async with vendors(Honest()) as [server]:
        await asyncio.to_thread(killed, server)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["stopped"] == "interrupted" and len(server.service.contexts) - 1 <= result["rows"] >= 8
    assert logitnet("verify", "result.json", "--dataset.path=text.txt")[1].startswith("Sound:")
