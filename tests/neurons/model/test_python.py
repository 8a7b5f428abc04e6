"""Predictors in plain Python, against sums worked out directly."""

import json
import math
import re
from collections import Counter

import numpy as np
import pytest

from neurons.commands.evaluate import Eval
from neurons.config.common import Compute
from neurons.model.loading import load_model
from protocol.errors import FailureKind, InputError, QueryError
from protocol.rpc.dendrite import Dendrite
from tests import tiny
from tests.direct import Pair, phrases
from tests.generation import generated
from tests.network import SMALL, model_service, serving
from tests.peers import UNSEEN_TEXT
from tests.support import ROOT, run

UNIFORM = """
import numpy as np

class Uniform:
    tokens = [bytes([byte]) for byte in range(256)]

    def predict(self, rows):
        return np.zeros((len(rows), 256))
"""
# Each byte's logit is how often the row holds it, so any token seen too early or too late shows.
COUNTING = """
class Counting(Uniform):
    def predict(self, rows):
        counts = np.array([np.bincount(row, minlength=256) for row in rows])
        rows[0].clear()
        return counts

class Counts:
    def __init__(self, rows):
        self.logits = Counting().predict(rows)

    def step(self, kept, tokens):
        self.logits = self.logits[kept]
        self.logits[range(len(kept)), tokens] += 1

class Cached(Uniform):
    prefill = Counts
"""


@pytest.fixture
def write(tmp_path):
    def call(source, name):
        (tmp_path / "predictor.py").write_text(UNIFORM + source)
        return f"{tmp_path}/predictor.py:{name}"

    return call


def counted_nats(context, span):
    for at in range(len(span)):
        counts = Counter(context + span[:at])
        yield math.log(sum(math.exp(counts[byte]) for byte in range(256))) - counts[span[at]]


@pytest.mark.parametrize("name", ["Counting", "Cached"])
def test_ragged_rows_score_as_worked_out_directly_in_a_batch_and_a_stream(write, name):
    served = Pair(write(COUNTING, name))
    contexts, spans = ["a", "héllo wörld", "xyz"], [b"abba", b"!", UNSEEN_TEXT[:90].encode()]
    targets = list(map(list, spans))
    batched = served.model.token_losses([list(text.encode()) for text in contexts], targets)
    for row, streamed in enumerate(served.streamed(contexts, targets)):
        expected = list(counted_nats(contexts[row].encode(), spans[row]))
        np.testing.assert_allclose(batched[row], expected, atol=1e-4)
        np.testing.assert_allclose(streamed, expected, atol=1e-3, rtol=1e-3)
    shares = phrases(served.ask("aaab"))
    assert shares[b"a"] / shares[b"b"] == pytest.approx(math.e**2, rel=1e-3)


def test_no_row_is_longer_than_the_window_and_each_begins_with_the_bos(write):
    source = """
class Short(Uniform):
    window, bos = 8, 1
    def predict(self, rows):
        assert all(len(row) <= 8 and row[0] == 1 for row in rows)
        return super().predict(rows)
"""
    served, target = Pair(write(source, "Short")), list(b"a span that is longer than the window")
    found = [*served.model.token_losses([target], [target]), *served.streamed(["a long context"], [target])]
    np.testing.assert_allclose(found, math.log(256), rtol=1e-3)


@pytest.mark.slow
def test_a_predictor_with_a_tokenizer_json_and_torch_scores_as_its_model_does(write, tmp_path):
    folder = tiny.tiny_gpt2(tmp_path / "model")
    source = f"""
import torch, transformers
from protocol.vocab.standard import standard_vocabulary

class Wrapped:
    tokens = standard_vocabulary().tokens
    tokenizer_json = open("{folder}/tokenizer.json").read()
    model = transformers.AutoModelForCausalLM.from_pretrained("{folder}")

    def predict(self, rows):
        return torch.stack([self.model(torch.tensor([row])).logits[0, -1] for row in rows])
"""
    served = Pair(write(source, "Wrapped"))
    served.plain = Pair(folder).plain
    served.assert_exact(["One", "A longer context"], [" unbelievably so", "."])
    assert served.tokenizer.encode(UNSEEN_TEXT[:999]) == Pair(folder).tokenizer.encode(UNSEEN_TEXT[:999])
    assert served.tokenizer.vocabulary.tokenizer_json


@pytest.mark.parametrize(
    ("result", "kind", "words"),
    [
        ("1 / 0", FailureKind.SERVER_ERROR, "raised ZeroDivisionError"),
        ("exit('a secret')", FailureKind.SERVER_ERROR, "raised SystemExit"),
        ("'text'", FailureKind.SERVER_ERROR, "raised ValueError"),
        ("np.zeros(256)", FailureKind.SERVER_ERROR, "shape [256], not [1, 256]"),
        ("None", FailureKind.SERVER_ERROR, "shape [], not [1, 256]"),
        ("[[0] * 255 + [np.nan]]", FailureKind.NAN, "NaN"),
        ("[[0] * 255 + [np.inf]]", FailureKind.NAN, "infinity"),
        ("[[-np.inf] * 256]", FailureKind.NAN, "infinity"),
    ],
)
async def test_a_fault_is_a_named_failure_and_the_server_lives_on(write, result, kind, words):
    source = f"""
class Faulty(Uniform):
    def predict(self, rows):
        return {result} if rows[0][-1] == ord("!") else [[-np.inf] * 97 + [1e30] + [0] * 158]
"""
    with model_service(load_model(write(source, "Faulty"), Compute())) as service:
        async with serving(service) as server:
            with pytest.raises(QueryError) as caught:
                await Dendrite(timeout=60).next_phrases(server.endpoint, "Stop!", 1)
            assert caught.value.kind == kind and words in caught.value.detail
            assert "secret" not in caught.value.detail
            assert await Dendrite(timeout=60).next_phrases(server.endpoint, "Go on", 1) == [("a", 1)]


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        ("", "Absent", "has no class Absent. It has Uniform"),
        ("", "", "name the predictor's class"),
        ("import not_installed", "Uniform", "ModuleNotFoundError at line 9: .*not_installed"),
        ("def broken(:", "Uniform", r"SyntaxError.*line 9"),
        ("exit(3)", "Uniform", "SystemExit at line 9"),
        ("class A(Uniform):\n def __init__(self, path): pass", "A", "TypeError.*'path'"),
        ("class A: tokens = Uniform.tokens", "A", "needs a method `predict"),
        ("class A(Uniform): tokens = ['a', 'b']", "A", "needs `tokens`"),
        ("class A(Uniform): tokens = []", "A", "must hold 1 to"),
        ("class A(Uniform): tokens = [b'a' * 2000]", "A", "at most 1,024 bytes"),
        ("class A(Uniform): eos = 256", "A", "`eos` of"),
        ("class A(Uniform): window = 0", "A", "`window` of"),
        ("class A(Uniform): tokenizer_json = 'tokenizer.json'", "A", "cannot load the tokenizer_json"),
        (
            "from tokenizers import Tokenizer, models\n"
            "class A(Uniform): tokenizer_json = Tokenizer(models.BPE({'a': 0}, [])).to_str()",
            "A",
            "does not number its tokens",
        ),
    ],
)
def test_a_class_that_cannot_be_used_is_one_line(write, source, name, cause):
    with pytest.raises(InputError, match=cause) as caught:
        load_model(write(source, name), Compute())
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["Counting", "Cached"])
async def test_it_generates_the_commonest_byte_of_each_prompt(write, name):
    model = load_model(write(COUNTING, name), Compute())
    assert await generated(model, ["banana", "a bubble"], 5) == ["aaaaa", "bbbbb"]


def test_what_a_predictor_prints_stays_out_of_the_result(write, tmp_path, capsys):
    source = """
print("loading")

class Chatty(Uniform):
    def predict(self, rows):
        print("predicting")
        return super().predict(rows)
"""
    (tmp_path / "held.txt").write_text("Two words")
    Eval.parse([write(source, "Chatty"), f"--dataset.path={tmp_path}/held.txt", "--json"]).run()
    printed = capsys.readouterr()
    assert json.loads(printed.out)["bpb"] == pytest.approx(8)
    assert "loading" in printed.err and "predicting" in printed.err


def test_the_manuals_ngram_model_learns_its_text(tmp_path, capsys):
    [example] = re.findall(r"```python\n(# ngram\.py.*?)```", (ROOT / "docs/models.md").read_text(), re.S)
    assert len(example.splitlines()) < 30
    (tmp_path / "ngram.py").write_text(example)
    (tmp_path / "train.txt").write_text(UNSEEN_TEXT[:20_000])
    held = UNSEEN_TEXT[20_000:22_000]
    (tmp_path / "held.txt").write_text(held)
    Eval.parse([f"{tmp_path}/ngram.py:Ngram", f"--dataset.path={tmp_path}/held.txt", "--json"]).run()
    shares = np.array(list(Counter(held).values())) / len(held)
    assert 1 < json.loads(capsys.readouterr().out)["bpb"] < -(shares * np.log2(shares)).sum()


@pytest.mark.slow
def test_a_uniform_predictor_scores_eight_bits_through_a_real_server_and_validator(write, tmp_path):
    (tmp_path / "text.txt").write_text(UNSEEN_TEXT + " naïve 渡船")
    # Against itself as the reference, a validator that ignored the server would find 8 too.
    source = "class Ascii(Uniform):\n    predict = lambda self, rows: [[9] * 128 + [0] * 128] * len(rows)"
    name, other, report = write(source, "Uniform"), write(source, "Ascii"), tmp_path / "report.json"
    flags = [f"--stream.reference={other}", f"--dataset.path={tmp_path}/text.txt", f"--report.path={report}"]
    result = run("logitnet", "localnet", name, *SMALL, *flags, "--neuron.max_steps=1")
    assert result.returncode == 0, result.stderr
    [peer] = json.loads(report.read_text())["peers"]
    assert (peer["model"], peer["status"]) == ("predictor.py:Uniform", "ok")
    assert peer["bpb"] == pytest.approx(8, abs=1e-6)


SIBLINGS = """
import hparams

class M:
    tokens = [bytes([byte]) for byte in range(256)]

    def predict(self, rows):
        from parts.late import LIKELY
        import hparams as again
        assert again is hparams
        return [[0.0 if byte < hparams.SIZE * LIKELY else -1e3 for byte in range(256)] for _ in rows]
"""


def test_two_predictors_each_import_the_files_beside_their_own(tmp_path):
    for name, size, likely in (("a", 128, 1), ("b", 64, 4)):
        (tmp_path / name / "parts").mkdir(parents=True)
        (tmp_path / name / "model.py").write_text(SIBLINGS)
        (tmp_path / name / "hparams.py").write_text(f"SIZE = {size}")
        (tmp_path / name / "parts/late.py").write_text(f"LIKELY = {likely}")
    models = [Pair(f"{tmp_path}/{name}/model.py:M").model for name in "ab"]
    found = [model.token_losses([[70]], [[71]])[0][0] / np.log(2) for model in models * 2]
    assert found == pytest.approx([7, 8, 7, 8])
