import os

import pytest

# Tests run two at a time beside child processes; spinning OpenMP threads would starve them all.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has an empty LOGITNET_HOME and none of the developer's settings."""
    for name in [name for name in os.environ if name.startswith("LOGITNET_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LOGITNET_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
async def network(home, tmp_path):
    from tests.network import Network

    async with Network(tmp_path) as network:
        yield network
