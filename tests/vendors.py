"""Cheap servers that sign receipts, and comparisons of them."""

import asyncio
import contextlib

from neurons.compare import compare
from tests.learners import write_records
from tests.network import serving
from tests.peers import UNSEEN_TEXT

SHORT_ROWS = {"rows": 32, "context_bytes": 16, "span_bytes": 64}
UNIFORM = """
import numpy as np

class Uniform:
    tokens = [bytes([byte]) for byte in range(256)]

    def predict(self, rows):
        return np.zeros((len(rows), 256))
"""


@contextlib.asynccontextmanager
async def vendors(*services, **options):
    """An axon for each."""
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(serving(each, **options)) for each in services]


def entrant(server):
    return f"{server.key}@{server.endpoint.address}"


async def contest(servers, text, **settings):
    names = [each if isinstance(each, str) else entrant(each) for each in servers]
    return await asyncio.to_thread(compare, names, text, **{"stream": SHORT_ROWS} | settings)


def write_text(path, start=0, size=60_000):
    path.write_text(UNSEEN_TEXT[start : start + size])
    return path


def write_sums(path, count=200, start=0):
    """The right answer is always the first choice."""
    sums = [
        {
            "question": f"What is {at} + 7?",
            "choices": [str(at + 7 + off) for off in range(4)],
            "answer": "A",
            "subject": ["even", "odd"][at % 2],
        }
        for at in range(start, start + count)
    ]
    return write_records(path, sums)
