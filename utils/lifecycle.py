"""Running a command to its end: its exit code, and the event loop of one that serves."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from loguru import logger

from protocol.errors import InputError, InputErrors, QueryError
from utils.log import printable
from utils.signals import STOP_SIGNALS


def exit_code(prog: str, work: Callable[[], int | None]) -> int:
    """Run a command. A user's mistake is one line and code 2; a failure of the machine or a peer, 1."""
    try:
        return work() or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, QueryError, OSError) as error:
        lines = error.lines if isinstance(error, InputErrors) else [str(error)]
        print(f"{prog}:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


def run_until_stopped(main: Coroutine[Any, Any, None]) -> None:
    """Run `main`. Ctrl-C or SIGTERM cancels it once, so that its `finally` blocks run to their end."""

    async def supervise() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(main)
        loop.set_exception_handler(_log_task_failure)
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(supervise())


def _log_task_failure(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    logger.opt(exception=context.get("exception")).error("A background task failed: {}", context["message"])
