import openai
import pytest

from neurons.gateway import router as directory
from tests.generation import gateway


@pytest.fixture
async def url(network, monkeypatch):
    monkeypatch.setattr(directory, "FRESH_SECONDS", -1)
    async with gateway(network.membership) as url:
        yield url


@pytest.fixture
async def client(url):
    """The real client, which also checks each reply against the types made from OpenAI's specification."""
    options = {"max_retries": 0, "_strict_response_validation": True}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", **options) as client:
        yield client
