"""A local entrant pays what plain transformers gives, and what it would pay as a server."""

import math
import re
from unittest.mock import Mock

import numpy as np
import pytest

from neurons.compare.entrants import LocalEntrant
from neurons.config.common import Compute
from neurons.engine.worker import Worker
from neurons.model.loading import load_model
from neurons.sampling.row import Row
from neurons.scoring.examiner import Examiner
from neurons.scoring.reference import load_reference
from protocol import Dendrite
from tests.learners import report, write_records
from tests.network import model_service
from tests.peers import UNSEEN_TEXT
from tests.plain import Direct
from tests.tiny import tiny_gpt2, tiny_opt
from tests.vendors import contest, vendors, write_text

pytestmark = pytest.mark.slow


async def test_one_pass_equals_plain_transformers_with_long_contexts_too(tmp_path):
    folder = tiny_gpt2(tmp_path / "model", max_position_embeddings=2_048)
    words = re.findall(r" [a-z]+", UNSEEN_TEXT)
    rows = [Row("".join(words[:size]), "".join(words[size : size + 40])) for size in (1, 30, 800)]
    assert rows[-1].size > 4_096
    worker = Worker()
    try:
        entrant = LocalEntrant("tiny", load_model(str(folder), Compute()), worker, "auto")
        score, _ = await entrant.score(None, 1, rows, Mock())
    finally:
        worker.stop()
    plain = Direct(folder)
    expected = [plain.bits(row.context, row.span) for row in rows]
    assert not any(map(math.isnan, expected))
    assert np.array(score.microbits) / 1e6 == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("window", "confidence"), [(256, 1), (256, 30), (16, 1)])
async def test_a_model_pays_the_same_as_its_server_when_sure_and_wrong_or_past_its_window(
    tmp_path, window, confidence
):
    from safetensors.torch import load_file, save_file

    folder = tiny_gpt2(tmp_path / "model", max_position_embeddings=window)
    weights = load_file(folder / "model.safetensors")
    weights["transformer.ln_f.weight"] *= confidence
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with model_service(load_model(str(folder), Compute())) as service:
        async with vendors(service) as [server]:
            result = await contest([server, str(folder)], write_text(tmp_path / "text.txt"), max_bytes=1_200)
    assert [each.status for each in result.entrants] == ["ok", "ok"]
    for challenge in result.challenges:
        remote, local = (score.microbits for score in challenge.scores.values())
        assert remote == pytest.approx(local, rel=3e-4)
    assert result.rows > 8


@pytest.mark.parametrize(("build", "window"), [(tiny_gpt2, 256), (tiny_gpt2, 16), (tiny_opt, 17)])
async def test_eval_an_entrant_the_reference_and_a_server_give_the_same_bits(tmp_path, build, window):
    folder = str(build(tmp_path / "model", max_position_embeddings=window))
    words = re.findall(r" [a-z]+", UNSEEN_TEXT)
    sizes = [(1, 3), (2, 70), (12, 9), (16, 30), (40, 25)]  # rows that fill the window at different steps
    rows = [Row("".join(words[:first]), "".join(words[first : first + rest])) for first, rest in sizes]
    pairs = write_records(
        tmp_path / "rows.jsonl", [{"prompt": row.context, "response": row.span} for row in rows]
    )
    documents = report("eval", folder, "--dataset.path", pairs)["documents"]
    model, examiner = (
        load_model(folder, Compute()),
        Examiner(Dendrite(), load_reference(folder, Compute()), 60),
    )
    with model_service(model) as service:
        local, _ = await LocalEntrant("tiny", model, service.scheduler.worker, "auto").score(
            None, 1, rows, Mock()
        )
        async with vendors(service) as [server]:
            served = (await examiner.replay(server.endpoint, rows)).stream
    await examiner.close()
    for found in (
        np.array(local.microbits) / 1e6,
        served.reference,
        [each["bpb"] * each["bytes"] for each in documents],
    ):
        np.testing.assert_allclose(found, served.bits, rtol=2e-4)
