import json

from neurons.config.dataset import Dataset
from neurons.corpus.prepare import prepare
from tests.neurons.corpus.samples import numbered, write_text
from tests.support import Process, run
from tests.tiny import tiny_gpt2

LOSSES = ("nLoss", "nvLoss", "sLoss", "vLoss")


def test_text_mds_and_a_resumed_run_give_identical_losses(tmp_path):
    text = write_text(tmp_path / "a.txt", [*numbered("a", 8, 200), "the"])
    prepare(Dataset(path=[text]), tmp_path / "mds", "uint16")

    def validate(hotkey, corpus, steps):
        report = tmp_path / f"{hotkey}.json"
        flags = {
            "wallet.hotkey": hotkey,
            "dataset.path": corpus,
            "dataset.seed": 5,
            "dataset.batch_size": 2,
            "neuron.rule": "next",
            "neuron.synapses": "next,lm",
            "neuron.step_seconds": 0,
            "neuron.max_steps": steps,
            "dendrite.timeout": 120,
            "report.path": report,
        }
        result = run("core_validator", *(f"--{name}={value}" for name, value in flags.items()))
        assert result.returncode == 0, result.stderr
        report = json.loads(report.read_text())
        assert report["corpus"]["short_documents"] == 1
        (peer,) = report["peers"]
        return [peer[name] for name in LOSSES]

    model = tiny_gpt2(tmp_path / "model")
    with Process(tmp_path / "server.log", "core_server", model, "--neuron.precision=float32") as server:
        server.wait_for("ready")
        whole = validate("text", text, 3)
        assert None not in whole
        assert validate("mds", tmp_path / "mds", 1) != whole
        assert validate("mds", tmp_path / "mds", 2) == whole
