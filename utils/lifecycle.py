"""How a process starts and stops: exit codes, signals, and not outliving its parent."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any

from loguru import logger

from protocol.errors import InputError, InputErrors, QueryError
from utils.log import printable

PARENT_VARIABLE = "LOGITNET_PARENT_PID"
ORPHAN_GRACE_SECONDS = 10


def exit_code(prog: str, work: Callable[[], int | None], *, serves: bool = False) -> int:
    """Run a command. A user's mistake is one line and code 2; a failure of the machine or a peer, 1.

    Ctrl-C and SIGTERM are the clean stop of a command that `serves`, and leave any other unfinished.
    """
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        threading.Thread(target=_follow, args=(int(parent),), daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):  # a script's background job starts with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    try:
        return work() or 0
    except KeyboardInterrupt:
        if not serves:
            print(f"{prog}: stopped before it had finished.", file=sys.stderr)
        return 0 if serves else 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, QueryError, OSError) as error:
        lines = error.lines if isinstance(error, InputErrors) else [str(error)]
        print(f"{prog}:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


def _follow(parent: int) -> None:
    """Stop when `parent` has gone, however it went."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORPHAN_GRACE_SECONDS)
    os._exit(1)


def run_until_stopped(main: Coroutine[Any, Any, None]) -> None:
    """Run `main`. Ctrl-C or SIGTERM cancels it once, so that its `finally` blocks run to their end."""

    async def supervise() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(main)
        loop.set_exception_handler(_log_task_failure)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(supervise())


def _log_task_failure(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    logger.opt(exception=context.get("exception")).error("A background task failed: {}", context["message"])
