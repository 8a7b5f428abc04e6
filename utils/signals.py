"""Stopping a command at Ctrl-C or SIGTERM, or once its parent has gone.

It imports only the standard library, so that a command can be stopped cleanly from its first moment.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
PARENT_VARIABLE = "LOGITNET_PARENT_PID"
ORPHAN_GRACE_SECONDS = 10
RETRY_SECONDS = 0.02


def stoppable(prog: str, work: Callable[[], int], *, serves: bool) -> int:
    """A command's exit code. A signal is the clean stop of one that `serves`, and leaves any other undone."""
    try:
        with on_stop(_interrupt):
            if parent := os.environ.pop(PARENT_VARIABLE, None):
                threading.Thread(target=_follow, args=(int(parent),), daemon=True).start()
            return work()
    except KeyboardInterrupt:
        if not serves:
            print(f"{prog}: stopped before it had finished.", file=sys.stderr)
        return 0 if serves else 1


@contextmanager
def on_stop(handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler`, which may raise, at either signal: once any import has ended, or at a second Ctrl-C.

    An import may swallow an exception or report another, and torch's aborts the process.
    """

    def receive(number: int, frame: FrameType | None) -> None:
        is_waiting = signal.setitimer(signal.ITIMER_REAL, 0)[0] > 0
        if (is_waiting and number == signal.SIGINT) or not _is_importing(frame):
            handler()
        else:
            signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(number))
            signal.setitimer(signal.ITIMER_REAL, RETRY_SECONDS)

    # A script's background job starts with SIGINT ignored, so Python's own handler cannot be counted on.
    before = {number: signal.signal(number, receive) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _is_importing(frame: FrameType | None) -> bool:
    """A user's model file is run by another way, since it may take minutes to load its weights."""
    return any(each.f_code.co_name == "_find_and_load" for each, _ in traceback.walk_stack(frame))


def _interrupt() -> None:
    raise KeyboardInterrupt


def _follow(parent: int) -> None:
    """Stop when `parent` has gone, however it went."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORPHAN_GRACE_SECONDS)
    os._exit(1)
