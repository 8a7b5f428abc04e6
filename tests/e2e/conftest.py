import pytest


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """One tiny GPT-2, in a folder called `tiny`, for tests that only read it."""
    from tests.tiny import tiny_gpt2

    return tiny_gpt2(tmp_path_factory.mktemp("models") / "tiny")
