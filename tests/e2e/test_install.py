"""The package as users get it: from a wheel, or from git, and run outside the checkout."""

import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from neurons.cli import COMMANDS
from tests.network import SMALL
from tests.support import ROOT
from tests.vendors import UNIFORM, write_text

pytestmark = pytest.mark.slow


def call(*line, **options):
    result = subprocess.run(list(map(str, line)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(tmp_path, tiny_folder, source):
    """The dependencies are borrowed from this environment; the project itself is not."""
    pip, environment = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "environment"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    package = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    venv.create(environment)
    call(*pip, "--python", environment / "bin/python", "install", "--no-deps", package)
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    where = call(environment / "bin/python", "-c", "import protocol; print(protocol.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)
    for program in ("core_server", "core_validator", "logitnet"):
        assert "usage:" in call(environment / "bin" / program, "--help", cwd=tmp_path)
    logitnet = environment / "bin/logitnet"
    flags = [*SMALL, f"--stream.reference={tiny_folder}", "--neuron.max_steps=1"]
    table = call(logitnet, "localnet", tiny_folder, *flags, cwd=tmp_path)
    assert table.splitlines()[3].split()[2:4] == ["tiny", "1.000"]
    call(logitnet, "table", "--html", "page.html", cwd=tmp_path)
    assert "tiny" in (tmp_path / "page.html").read_text()
    (tmp_path / "m.py").write_text(UNIFORM)
    flags = [
        f"--dataset.path={write_text(tmp_path / 'a.txt')}",
        "--stream.span_bytes=64",
        "--html=result.html",
    ]
    assert "tiny is best" in call(logitnet, "compare", tiny_folder, "m.py:Uniform", *flags, cwd=tmp_path)
    assert "tiny is best" in (tmp_path / "result.html").read_text()


def test_help_answers_without_importing_torch():
    script = f"""
import contextlib, sys
from neurons.cli import main
for name in {list(COMMANDS)!r}:
    with contextlib.suppress(SystemExit):
        main([*name.split(), "--help"])
print(sorted({{"torch", "transformers"}} & sys.modules.keys()))
"""
    output = call(sys.executable, "-c", script)
    assert output.count("usage:") == len(COMMANDS)
    assert output.endswith("\n[]\n")
