"""logitnet localnet, and core_validator, as processes."""

import asyncio
import json
import signal

import psutil
import pytest

from tests.network import SMALL
from tests.peers import UNSEEN_TEXT, Honest
from tests.support import Process, all_ended, run, wait_for
from tests.vendors import UNIFORM

pytestmark = pytest.mark.slow

# No stream, so the validator needs no model of its own and starts at once.
QUICK = [*SMALL, "--neuron.rule=next", "--neuron.synapses=next"]


def peers_in(path):
    return json.loads(path.read_text())["peers"] if path.exists() else []


def test_a_dead_server_is_reported_and_ctrl_c_leaves_nothing_behind(tmp_path, tiny_folder):
    (tmp_path / "utils.py").write_text("raise SystemExit('the wrong utils')")
    report = tmp_path / "report.json"
    flags = [*QUICK, "--neuron.step_seconds=0.2", f"--report.path={report}"]
    with Process(tmp_path / "log", "logitnet", "localnet", *[tiny_folder] * 2, *flags, cwd=tmp_path) as net:
        net.wait_for("Step 1")
        children = psutil.Process(net.popen.pid).children(recursive=True)
        next(child for child in children if "core_server" in child.cmdline()).kill()
        net.wait_for("was killed by signal 9")
        wait_for(lambda: {peer["status"] for peer in peers_in(report)} == {"ok", "unreachable"})
        net.popen.send_signal(signal.SIGINT)
        assert net.popen.wait(60) == 0
    assert all_ended(children)
    assert "Traceback" not in net.output
    assert json.loads(run("logitnet", "table", "--json").stdout) == json.loads(report.read_text())


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_no_child_outlives_a_localnet(tmp_path, tiny_folder, number, code):
    flags = [*QUICK, "--neuron.step_seconds=1"]
    with Process(tmp_path / "log", "logitnet", "localnet", tiny_folder, *flags) as net:
        net.wait_for("Step 1")
        children = psutil.Process(net.popen.pid).children(recursive=True)
        net.popen.send_signal(number)
        assert net.popen.wait(60) == code
    assert len(children) == 2
    wait_for(lambda: all_ended(children), 30)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_every_kind_of_model_is_ranked_on_each_domain(tmp_path):
    pytest.importorskip("llama_cpp")
    import peft
    import transformers

    from tests.gguf_files import bpe_llama, write_gguf

    base = bpe_llama(tmp_path / "base")
    write_gguf(base, tmp_path / "model.gguf")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), lora)
    model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "uniform.py").write_text(UNIFORM)
    (tmp_path / "words.txt").write_text(UNSEEN_TEXT)
    (tmp_path / "squares.txt").write_text(" ".join(str(number**2) for number in range(2_000)))
    models = ["adapter", "model.gguf", "uniform.py:Uniform"]
    flags = ["--dataset.domains", "words=words.txt", "squares=squares.txt", *SMALL, "--stream.reference=base"]
    flags += ["--neuron.max_steps=1", "--neuron.precision=float32", "--dendrite.timeout=300"]
    result = run("logitnet", "localnet", *models, *flags, "--report.path=report.json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    peers = {peer["model"]: peer for peer in peers_in(tmp_path / "report.json")}
    assert {name: (peer["status"], peer["detail"]) for name, peer in peers.items()} == dict.fromkeys(
        models, ("ok", None)
    )
    for peer in peers.values():
        assert {name for name, own in peer["domains"].items() if own["bpb"] > 0} == {"words", "squares"}


def test_a_model_that_cannot_load_stops_the_localnet_with_its_cause(tmp_path):
    (tmp_path / "empty").mkdir()
    result = run("logitnet", "localnet", tmp_path / "empty")
    assert result.returncode == 2
    assert "config.json" in result.stderr
    assert "Traceback" not in result.stderr


async def test_a_validator_killed_at_any_moment_resumes_from_its_last_step(tmp_path, network):
    await network.serve(Honest())
    report, updates = tmp_path / "report.json", 0
    flags = [*QUICK, "--neuron.step_seconds=0", f"--report.path={report}"]
    for pause in (0, 0.007, 0.013, 0.029):
        report.unlink(missing_ok=True)
        with Process(tmp_path / "log", "core_validator", *flags) as validator:
            # A step of this peer is mostly saving, so that is where most kills land.
            await asyncio.to_thread(wait_for, report.exists)
            await asyncio.sleep(pause)
            validator.popen.kill()
        assert "damaged" not in validator.output
        assert ("Resuming from step" in validator.output) == bool(updates)
        assert updates < (updates := peers_in(report)[0]["updates"])
