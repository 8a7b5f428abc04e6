"""The process that runs a stranger's tokenizer.json, under caps on memory and CPU time.

Standard input gives the file's size and its number of tokens on a line, the file, and then a JSON list of
[context, span] rows on each line. Each is answered with the rows' hints, flattened: [token, start, end, …].
"""

import contextlib
import itertools
import json
import resource
import signal
import sys

import tokenizers

from protocol.vocab.hints import find_hints, open_tokenizer

MEMORY_BYTES = 2 << 30
LOAD_SECONDS, LOAD_SECONDS_A_BYTE = 1.0, 1e-7
LOAD_SECONDS_A_TOKEN = 2.5e-5  # Gemma's 262,144 tokens get about three times what they need
ENCODE_SECONDS, ENCODE_SECONDS_A_BYTE = 0.2, 1e-5


def hints(tokenizer: tokenizers.Tokenizer, context: str, span: str) -> list[int]:
    found = find_hints(tokenizer, context, span)
    if len(found) > 3 * len(span.encode()) + 8:  # a space can take three
        sys.exit("far more tokens than bytes")
    return list(itertools.chain.from_iterable(found))


def allow(seconds: float) -> None:
    """CPU time, not clock time: a busy machine is not the tokenizer's fault. The signal kills."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def main() -> None:
    for limit, most in (
        (resource.RLIMIT_AS, MEMORY_BYTES),
        (resource.RLIMIT_FSIZE, 0),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError, OSError):  # macOS has no cap on address space
            resource.setrlimit(limit, (most, most))
    size, tokens = map(int, sys.stdin.buffer.readline().split())
    source = sys.stdin.buffer.read(size)
    allow(LOAD_SECONDS + LOAD_SECONDS_A_BYTE * size + LOAD_SECONDS_A_TOKEN * tokens)
    tokenizer = open_tokenizer(source)
    for line in sys.stdin.buffer:
        allow(ENCODE_SECONDS + ENCODE_SECONDS_A_BYTE * len(line))
        print(json.dumps([hints(tokenizer, *row) for row in json.loads(line)]), flush=True)


if __name__ == "__main__":
    main()
