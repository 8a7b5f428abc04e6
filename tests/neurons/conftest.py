import random
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """Secret seeds choose the rows, and the order of hotkeys who gets which. Both repeat in every run."""
    monkeypatch.setattr("utils.shuffle.secrets", SimpleNamespace(randbits=random.Random(0).getrandbits))
    monkeypatch.setattr("protocol.identity.secrets", SimpleNamespace(token_bytes=random.Random(1).randbytes))
