"""Cheap servers that sign receipts, and comparisons of them."""

import asyncio
import contextlib

from neurons.compare import compare
from tests.network import serving
from tests.peers import UNSEEN_TEXT

SHORT_ROWS = {"rows": 32, "context_bytes": 16, "span_bytes": 64}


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
