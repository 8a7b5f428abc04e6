"""Distance on loopback."""

import asyncio
import contextlib
import math

from protocol import Endpoint
from protocol.endpoint import split_address


@contextlib.asynccontextmanager
async def delayed(endpoint, seconds, uplink=math.inf):
    """A line that holds every byte for `seconds` each way. `uplink` is the server's, in bit/s."""
    loop = asyncio.get_running_loop()

    async def carry(reader, writer, rate):
        held, free = asyncio.Queue(), 0

        async def deliver():
            while (due := await held.get())[1]:
                await asyncio.sleep(due[0] - loop.time())
                writer.write(due[1])

        delivering = asyncio.create_task(deliver())
        with contextlib.closing(writer):
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    free = max(free, loop.time()) + 8 * len(data) / rate
                    held.put_nowait((free + seconds, data))
            held.put_nowait((0, b""))
            await delivering

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*split_address(endpoint.address))
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(carry(reader, far_writer, math.inf), carry(far_reader, writer, uplink))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as listener:
        yield Endpoint(f"127.0.0.1:{listener.sockets[0].getsockname()[1]}")
