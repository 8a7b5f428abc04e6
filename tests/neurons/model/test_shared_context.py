import numpy as np
import pytest

from neurons.config.common import Compute
from neurons.model.loading import load_model
from tests import tiny
from utils.jobs import finish


@pytest.mark.parametrize("make", [tiny.tiny_opt, tiny.tiny_sentencepiece])
def test_a_shared_context_is_read_once_and_changes_no_loss(make, tmp_path):
    model = load_model(str(make(tmp_path)), Compute(device="cpu", precision="float32"))
    targets, fed = [[5], [6, 7, 8, 9], [10, 11]], []
    embeddings = model.runner.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    for length, shared in ((3, False), (100, True), (251, True), (300, False)):  # the window is 256
        contexts = [list(range(100, 100 + length))] * len(targets)
        expected = model.token_losses(contexts, targets)
        fed.clear()
        losses = finish(model.choice_losses(model.begin(contexts[0]), targets))
        assert (sum(fed) < 2 * length) == shared
        for row, other in zip(losses, expected, strict=True):
            np.testing.assert_allclose(row, other, atol=1e-4)
