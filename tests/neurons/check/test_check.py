import json
import socket
import time
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers

from neurons.check.findings import Findings
from neurons.check.model import check_tokenizer
from neurons.commands.check import Check
from neurons.model.transformers.tokenizer import HubTokenizer
from protocol.errors import InputError
from protocol.rpc import auth
from protocol.rpc.admission import Admission, Policy
from tests import tiny
from tests.network import SMALL, serving
from tests.peers import Altered, Honest
from tests.records import Network
from tests.support import run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.tiny_gpt2(tmp_path_factory.mktemp("model"))


@pytest.fixture
def check(model, capsys):
    def call(*args):
        code = Check.parse([*map(str, args), *SMALL, f"--stream.reference={model}", "--json"]).run()
        report = json.loads(capsys.readouterr().out)
        return code, report, {finding["name"]: finding for finding in report["findings"]}

    return call


@pytest.fixture
def check_address(model):
    async def call(server, *flags):
        findings = Findings()
        command = Check.parse(
            ["--address", server.endpoint.address, *SMALL, f"--stream.reference={model}", *flags]
        )
        await command.examine(findings)
        return {finding.name: finding for finding in findings.items}

    return call


def test_each_domain_gets_the_bits_of_its_own_text(check, tmp_path):
    # Half of its probability is on the digits, and half on the other 246 bytes.
    (tmp_path / "digits.py").write_text(
        "import numpy as np\n"
        "class Digits:\n"
        "    tokens = [bytes([byte]) for byte in range(256)]\n"
        "    def predict(self, rows):\n"
        "        return -np.log([[10 if token.isdigit() else 246 for token in self.tokens]] * len(rows))\n"
    )
    random = np.random.default_rng(0)
    for name, alphabet in {"sums": "0123456789", "words": "abcdefgh "}.items():
        (tmp_path / f"{name}.txt").write_text("".join(random.choice(list(alphabet), 20_000)))
    domains = [f"{name}={tmp_path}/{name}.txt" for name in ("sums", "words")]
    _, report, lines = check(f"{tmp_path}/digits.py:Digits", "--dataset.domains", *domains)
    found = {name: figures["bpb"] for name, figures in report["domains"].items()}
    assert found == pytest.approx({"sums": np.log2(20), "words": np.log2(492)}, abs=0.01)
    assert lines["In sums"]["text"].startswith("4.32")


@pytest.mark.slow
def test_a_sound_model_is_ready_and_takes_the_bits_that_its_weights_give(check, model):
    code, report, _ = check(model)
    assert (code, report["verdict"]) == (0, "ok")
    assert (report["tokenizer"], report["window"], report["precision"]) == ("byte-level BPE", 256, "float32")
    # The reference is the same model, and is computed directly, with no server between.
    assert report["bpb"] == pytest.approx(report["reference_bpb"], rel=1e-3)
    assert all(report[key] > 0 for key in ("nLoss", "sLoss", "nTime", "streamTime", "memory_bytes"))


@pytest.mark.slow
def test_a_nan_model_is_not_ready(check, tmp_path):
    from safetensors.torch import load_file, save_file

    path = tiny.tiny_gpt2(tmp_path / "nan") / "model.safetensors"
    weights = load_file(path)
    weights["transformer.ln_f.weight"][0] = np.nan
    save_file(weights, path, {"format": "pt"})
    code, report, findings = check(path.parent)
    assert (code, report["verdict"]) == (1, "problem")
    for name in ("TextCausalLM, Next", "TextCausalLMStream"):
        assert "NaN" in findings[name]["text"] and "--neuron.precision float32" in findings[name]["fix"]


def test_a_short_window_and_a_python_tokenizer_are_warned_of(check, tmp_path):
    code, report, findings = check(tiny.tiny_biogpt(tmp_path / "bio", max_position_embeddings=32))
    assert (code, report["verdict"]) == (0, "warning")
    assert "longest match" in findings["Tokenizer"]["fix"]
    assert "longer window" in findings["Context window"]["fix"]


def tokenizer_finding(tokenizer, text):
    findings = Findings()
    check_tokenizer(tokenizer, [SimpleNamespace(context="One ", span=text)], findings)
    return findings.items[0]


def test_a_cut_that_does_not_spell_the_text_is_warned_of():
    def tokenizer(normalizer):
        pieces = {f"<0x{byte:02X}>": byte for byte in range(256)}
        made = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [], byte_fallback=True))
        made.normalizer = normalizer
        return HubTokenizer(transformers.TokenizersBackend(tokenizer_object=made))

    assert tokenizer_finding(tokenizer(None), "more Time").level == "ok"
    folded = tokenizer_finding(tokenizer(tokenizers.normalizers.NFKC()), "ﬁne day")
    assert "'ﬁne day' becomes 'fine day'" in folded.fix
    marked = tokenizer_finding(tokenizer(tokenizers.normalizers.Replace(" ", "▁")), "more time")
    assert "a space as three byte tokens" in marked.fix


def test_longest_match_is_no_fault_where_it_is_the_tokenizers_own_cut():
    assert tokenizer_finding(HubTokenizer(transformers.ByT5Tokenizer()), "more time").level == "ok"


@pytest.mark.slow
async def test_a_running_server_is_scored_and_a_late_one_learns_by_how_much(check_address):
    async with serving(Altered(Honest()), network="theirs") as server:
        findings = await check_address(server)
        assert {finding.level for finding in findings.values()} == {"ok"}
        assert server.key in findings["Signature"].text and "Bits per byte" in findings
        server.service.forward = Altered(Honest(), delay=1).forward
        late = (await check_address(server, "--dendrite.timeout=0.9"))["TextCausalLM, Next"]
        assert late.level == "problem" and "of the 0.9 s allowed" in late.text


async def test_a_check_asks_what_is_offered_and_an_unlisted_one_is_told_of_the_list(check_address):
    score = frozenset(["score"])
    async with serving(Honest(), admission=Admission(Policy(offers=score))) as server:
        findings = await check_address(server)
    assert {finding.level for finding in findings.values()} == {"ok"}
    assert (findings["Offers"].text, "Bits per byte" in findings, "Losses" in findings) == (
        "score",
        True,
        False,
    )
    async with serving(Honest(), admission=Admission(Policy(allow=frozenset(["5"]), offers=score))) as server:
        assert "--neuron.allow" in (await check_address(server))["Queries"].text


async def test_a_wrong_clock_another_network_and_a_closed_server_are_each_named(
    check_address, monkeypatch, tmp_path
):
    (tmp_path / "charter.json").write_bytes(Network().charter.encode())
    async with serving(Honest(), admission=Admission(Policy(open=False))) as server:
        findings = await check_address(server)
        assert findings["Queries"].level == "warning" and "--wallet.hotkey" in findings["Queries"].fix
        findings = await check_address(server, f"--network.charter={tmp_path / 'charter.json'}")
        assert findings["Network"].level == "problem"
        monkeypatch.setattr(auth, "time", SimpleNamespace(time=lambda: time.time() + 600.0))
        clock = (await check_address(server))["Clock"]
        assert clock.level == "problem" and "ahead" in clock.text
        assert float(clock.text.split()[0]) == pytest.approx(600, abs=5)


def test_an_address_where_nothing_listens_is_a_problem_with_a_fix():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        result = run("logitnet", "check", "--address", f"127.0.0.1:{held.getsockname()[1]}")
    assert (result.returncode, result.stderr) == (1, "")
    assert all(words in result.stdout for words in ("cannot be reached", "--axon.ip", "Verdict: not ready"))


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "either a MODEL"),
        (["--address=nowhere"], "HOST:PORT"),
        (["x", "--dataset.block_size=4096", "--dataset.batch_size=32"], "no server would"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(args, words):
    with pytest.raises(InputError, match=words):
        Check.parse(args).run()
