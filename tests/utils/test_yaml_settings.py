import pytest

from neurons import cli
from neurons.commands.check import Check
from neurons.commands.table import Table
from neurons.config.dataset import ValidatorDataset
from protocol.errors import InputError
from utils.settings import Command

CLEAN = "dataset:\n  path: [café.txt, b.txt]\n  field: '007'\n  batch_size: 3\n  reuse: yes\n"
EXPECTED = {"path": ["café.txt", "b.txt"], "field": "007", "batch_size": 3, "reuse": True}


class Example(Command):
    dataset: ValidatorDataset


@pytest.fixture
def parse(tmp_path):
    def parse(content, *flags):
        path = tmp_path / "settings.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Example.parse(["--config", str(path), *flags]).dataset.model_dump(
            mode="json", exclude_unset=True
        )

    return parse


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(codec) for codec in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n  \n"),
        "# My validator\n---\n" + CLEAN + "  seed:\n  max_epochs: NULL\n",
        CLEAN + "---\n",
        CLEAN.replace("dataset", "Dataset").replace("batch_size", "BATCH_SIZE"),
        CLEAN.removeprefix("dataset:\n").replace("  ", "dataset."),
    ],
)
def test_a_file_saved_another_way_gives_the_same_settings(parse, content):
    assert parse(content) == EXPECTED


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n", "dataset:\n"])
def test_an_empty_file_changes_nothing(parse, content):
    assert parse(content) == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8.*Save it as UTF-8"),
        (CLEAN + "\tseed: 1\n", "line 6: found character"),
        (CLEAN + "  seed: '1\n\n", "from line 6"),
        (CLEAN + "  seed: \x01\n", "line 6: .*control character"),
        (CLEAN + "  sead: 1\n", "line 6: unknown setting dataset.sead. Did you mean dataset.seed"),
        (CLEAN + "  Reuse: no\n", "line 6: dataset.reuse is set twice"),
        (CLEAN + "  seed: many\n", "line 6: --dataset.seed 'many'"),
        ("\ndataset: a.txt", "line 2: dataset is a section.*dataset.path"),
        (CLEAN + "---\ndataset.seed: 1\n", "line 7: a second YAML document"),
        ("My validator\n", "line 1: expected a setting"),
        ("dataset.path: &loop [*loop]", "line 1: .*nothing nested"),
        ("dataset.path: " + "[" * 2_000, "nested too deeply"),
        ("#" * (2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_a_fault_is_reported_with_its_file_and_line(parse, content, message):
    with pytest.raises(InputError, match=f"settings.yaml.*{message}"):
        parse(content)


def test_a_choice_is_taken_in_any_case(parse):
    assert parse("dataset.short_documents: ERROR", "--dataset.split", "File") == {
        "short_documents": "error",
        "split": "file",
    }


def test_a_bad_flag_is_not_blamed_on_the_file(parse):
    with pytest.raises(InputError, match=r"^--dataset\.batch_size 'x'"):
        parse(CLEAN, "--dataset.batch_size", "x")


def test_a_file_for_the_neurons_serves_other_commands_and_a_typo_is_still_refused(
    tmp_path, monkeypatch, capsys
):
    ran, file = [], tmp_path / "lab.yaml"
    monkeypatch.setattr(Check, "run", lambda command: ran.append(command))
    monkeypatch.setattr(Table, "run", lambda command: ran.append(command))
    monkeypatch.setattr("utils.log.configure", lambda **_: None)
    file.write_text(
        "network.charter: lab.json\nregistry:\n  url: /ip4/127.0.0.1/tcp/8190\naxon.ip: 0.0.0.0\n"
    )
    for words in (["check", "gpt2"], ["table"]):
        assert cli.main(["logitnet", *words, "--config", str(file)]) == 0
    assert len(ran) == 2 and ran[0].network.charter.name == "lab.json"
    file.write_text("registry.urll: x\n")
    assert cli.main(["logitnet", "table", "--config", str(file)]) == 2
    assert "Did you mean registry.url?" in capsys.readouterr().err
