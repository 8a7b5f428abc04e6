"""Flags, environment and YAML."""

import contextlib
from operator import attrgetter
from pathlib import Path
from typing import get_origin

import pytest

from neurons.cli import COMMANDS, command_class
from neurons.commands.core_server import CoreServer
from neurons.commands.core_validator import CoreValidator, Localnet
from protocol.errors import InputError
from utils.log import printable
from utils.settings import leaves, to_flags


def test_flags_beat_the_environment_which_beats_yaml_which_beats_defaults(tmp_path, monkeypatch):
    (path := tmp_path / "s.yaml").write_text(
        "axon: {port: 1, max_queue: 1}\naxon.max_streams: 1\nneuron:\n  blacklist:\n    stake: 4\n"
    )
    monkeypatch.setenv("LOGITNET_AXON_PORT", "2")
    monkeypatch.setenv("LOGITNET_AXON__MAX_QUEUE", "2")
    server = CoreServer.parse(["--config", str(path), "--axon.port", "3"])
    axon = server.axon
    assert (axon.port, axon.max_queue, axon.max_streams, axon.ip) == (3, 2, 1, "127.0.0.1")
    assert server.neuron.blacklist.stake == 4


@pytest.mark.parametrize(
    ("line", "model", "debug"),
    [
        ("--logging.debug true", "gpt2", True),
        ("--logging.debug distilgpt2", "distilgpt2", True),
        ("--logging.debug false distilgpt2", "distilgpt2", False),
        ("distilgpt2 --logging.debug", "distilgpt2", True),
        ("--neuron.model_name distilgpt2", "distilgpt2", False),
    ],
)
def test_a_switch_never_swallows_the_model_nor_becomes_it(line, model, debug):
    server = CoreServer.parse(line.split())
    assert (server.neuron.model_name, server.logging.debug) == (model, debug)


@pytest.mark.parametrize(
    ("command", "line", "message"),
    [
        (CoreServer, "--axon.prot 1", "unknown flag --axon.prot. Did you mean --axon.port?"),
        (CoreServer, "--device cpu", "Did you mean --neuron.device?"),
        (CoreServer, "--axon.port many", "--axon.port 'many'"),
        (CoreServer, "--neuron.blacklist.stake -1", "--neuron.blacklist.stake '-1'"),
        (CoreServer, f"--axon.max_queue {'9' * 400}", "--axon.max_queue is too large: it has 400 digits."),
        (CoreServer, f"--axon.port {'9' * 400}", "9…': input should be less"),
        (CoreServer, "--train.weight_decay 1e300", "--train.weight_decay times"),
        (CoreServer, "a b", "unexpected argument 'b'"),
        (CoreServer, "a --neuron.model_name b", "MODEL is given twice"),
        (CoreServer, "--wallet.hotkey ../x", "plain name"),
        (CoreServer, "--config missing.yaml", "missing.yaml: No such file"),
        (CoreValidator, "--dendrite.timeout nan", "--dendrite.timeout 'nan'"),
        (CoreValidator, "--neuron.synapses next", "leaves out stream"),
        (CoreValidator, "--neuron.synapses nxet", "next,lm,stream"),
    ],
)
def test_a_mistake_is_named(command, line, message):
    with pytest.raises(InputError) as caught:
        command.parse(line.split())
    assert message in str(caught.value)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["a.txt", "notes/config.json", "mine/model.safetensors", "mine.gguf"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()


@pytest.mark.parametrize("model", ["./mine", "mine.gguf", "distilgpt2", "org/name@v2", "mine.py:Model"])
@pytest.mark.parametrize("paths", [["a.txt"], ["a.txt", "notes", "*.md"]])
def test_a_list_flag_stops_at_the_model(files, paths, model):
    server = CoreServer.parse(["--dataset.path", *paths, model, "--logging.debug"])
    assert (server.neuron.model_name, server.dataset.path) == (model, list(map(Path, paths)))
    assert CoreServer.parse(["--dataset.path", *paths]).dataset.path == list(map(Path, paths))


@pytest.mark.parametrize(
    "line",
    [
        "--dataset.path a.txt gpt2 mine",
        "gpt2 --dataset.path a.txt notes mine",
        "--dataset.domains a=a.txt b=notes gpt2 mine",
        "--dashboard.host_names box box.example gpt2 mine",
        "gpt2 --dataset.domains a=a.txt mine --logging.debug",
        "--dataset.path a.txt -- gpt2 mine",
    ],
)
def test_a_list_flag_leaves_every_model_in_its_order(files, line):
    assert Localnet.parse(line.split()).models == ["gpt2", "mine"]


def test_a_list_of_hotkeys_or_addresses_stops_at_the_model():
    hotkey = "5GrwvaEF5zXb26Fz9rcQpDWS57CtERHpNehXCPcNoHGKutQY"
    server = CoreServer.parse(["--neuron.allow", hotkey, hotkey, "./mine"])
    assert (server.neuron.model_name, server.neuron.allow) == ("./mine", [hotkey, hotkey])
    with pytest.raises(InputError, match=r"--neuron\.allow '5Grw'"):
        CoreServer.parse(["./mine", "--neuron.allow", hotkey, "5Grw"])


@pytest.mark.parametrize(
    "line",
    [
        "--dataset.domains a=a.txt b=notes gpt2 127.0.0.1:8091",
        "--dataset.path a.txt notes gpt2 127.0.0.1:8091",
        "gpt2 --dataset.path a.txt 127.0.0.1:8091",
        "gpt2 --dataset.path a.txt -- 127.0.0.1:8091",
    ],
)
def test_a_list_flag_leaves_every_entrant(files, line):
    assert command_class("logitnet compare").parse(line.split()).entrants == ["gpt2", "127.0.0.1:8091"]


def test_a_mistyped_path_stays_a_path_once_the_model_is_named(files):
    assert CoreServer.parse(["gpt2", "--dataset.path", "a.txt", "b.tx"]).dataset.path[1] == Path("b.tx")


@pytest.mark.parametrize("name", COMMANDS)
def test_no_commands_list_flag_takes_a_model_silently(files, name):
    command = command_class(name)
    for key, field in leaves(command) if command.positionals else ():
        if get_origin(field.annotation) is list and key not in command.positionals.values():
            with contextlib.suppress(InputError):
                parsed = command.parse([f"--{key}", "a=a.txt", "./mine"])
                assert len(attrgetter(key)(parsed)) == 1, key


def test_settings_survive_being_passed_to_a_child():
    flags = [
        "--dataset.path",
        "a b.txt",
        "c",
        "--logging.json",
        "--neuron.synapses",
        "stream,lm",
        "--dataset.seed=0",
    ]
    given = Localnet.parse(["m1", "m2", *flags]).model_dump(
        exclude_unset=True, by_alias=True, exclude={"models"}
    )
    assert CoreValidator.parse(to_flags(given)) == CoreValidator.parse(flags)


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2J\n\u202e地") == "a\\x1b[2J\\n\\u202e地"
