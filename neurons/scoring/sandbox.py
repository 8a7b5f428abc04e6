"""The tokenizers that peers declare, each kept at arm's length in a process of its own."""

import asyncio
import contextlib
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from loguru import logger

from protocol.errors import FailureKind, QueryError
from protocol.rpc.dendrite import Connection
from protocol.synapse import Context, Vocabulary
from protocol.vocab.hints import Hint
from protocol.vocab.segment import Segment, Segmenter, as_charged, text_to_cut

CLOCK_SECONDS = 45  # a backstop; the child's own cap on CPU time acts long before
MAX_ANSWER_BYTES = 64 << 20
BACK_OFF = 8  # after n failures, the tokenizer sits out BACK_OFF ** n challenges
MAX_VOCABULARIES = 32
MAX_PROCESSES = 8  # between steps
MAX_CHANGES = 3
CHANGE_SECONDS = 600


class SandboxedSegmenter:
    """A Segmenter led by a peer's tokenizer. When that fails, longest match stands in."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._segmenter = Segmenter(vocabulary)
        self._process: asyncio.subprocess.Process | None = None
        self._lock = asyncio.Lock()
        self._failures = self._sitting_out = 0

    async def cut(self, rows: Sequence[tuple[Context, str, bool]]) -> list[list[Segment]]:
        """The segments of each row's span, given its context and whether it ends a turn."""
        texts = [text_to_cut(self.vocabulary, context, span) for context, span, _ in rows]
        async with self._lock:
            hints = await self._hints(texts)

        def segments(at: int) -> list[Segment]:
            found = self._segmenter.cut(texts[at][1].encode(), hints[at] if hints else [])
            return as_charged(self.vocabulary, found, *rows[at][1:])

        return await asyncio.to_thread(lambda: list(map(segments, range(len(rows)))))

    @property
    def has_failed(self) -> bool:
        return self._failures > 0

    async def rest(self) -> None:
        """End the process, once it is free. The next `cut` starts another."""
        async with self._lock:
            await self._end()

    async def _hints(self, rows: Sequence[tuple[str, str]]) -> list[list[Hint]]:
        if not self.vocabulary.tokenizer_json or self._sitting_out:
            self._sitting_out = max(0, self._sitting_out - 1)
            return []
        try:
            async with asyncio.timeout(CLOCK_SECONDS):
                answer = await self._ask(json.dumps(rows, ensure_ascii=False).encode() + b"\n")
            return [list(zip(flat[::3], flat[1::3], flat[2::3], strict=True)) for flat in json.loads(answer)]
        except (OSError, ValueError):
            await self._end()
            self._failures += 1
            self._sitting_out = BACK_OFF**self._failures
            logger.warning(
                f"Declared tokenizer {self.vocabulary.digest.hex()[:8]} failed, or passed its cap on time or "
                f"memory. Longest match stands in for {self._sitting_out + 1} challenges."
            )
            return []
        except asyncio.CancelledError:
            await self._end()  # or its answer would be taken for the next question's
            raise

    async def _ask(self, line: bytes) -> bytes:
        if not self._process:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", Path(__file__).with_name("sandbox_child.py")),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))}
                | {"TOKENIZERS_PARALLELISM": "false"},
                limit=MAX_ANSWER_BYTES,
                start_new_session=True,  # Ctrl-C is for the validator, which ends this in order
            )
            source = self.vocabulary.tokenizer_json
            line = b"%d %d\n%b%b" % (len(source), len(self.vocabulary.tokens), source, line)
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(line)
        await self._process.stdin.drain()
        return await self._process.stdout.readline()

    async def _end(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate(b"")


class VocabularyCache:
    def __init__(self) -> None:
        self._segmenters: dict[bytes, SandboxedSegmenter] = {}  # the least recently used first
        self._fetched: dict[tuple[str, bytes], float] = {}

    async def segmenter(self, connection: Connection) -> SandboxedSegmenter:
        digest = connection.vocabulary_digest
        if digest not in self._segmenters:
            # A new tokenizer costs a download and a process, so a peer may not bring one to every step.
            if (
                sum(key == connection.hotkey and other != digest for key, other in self._fetched)
                >= MAX_CHANGES
            ):
                raise QueryError(
                    FailureKind.BAD_REPLY,
                    f"declared over {MAX_CHANGES} tokenizers in {CHANGE_SECONDS // 60} minutes",
                )
            self._fetched[connection.hotkey, digest] = time.monotonic()
            vocabulary = await connection.vocabulary()
            self._segmenters.setdefault(digest, SandboxedSegmenter(vocabulary))
        self._segmenters[digest] = self._segmenters.pop(digest)
        return self._segmenters[digest]

    async def trim(self) -> None:
        """Between steps, give back what has not been used lately."""
        horizon = time.monotonic() - CHANGE_SECONDS
        self._fetched = {key: when for key, when in self._fetched.items() if when > horizon}
        await asyncio.gather(*(old.rest() for old in list(self._segmenters.values())[:-MAX_PROCESSES]))
        self._segmenters = dict(list(self._segmenters.items())[-MAX_VOCABULARIES:])

    async def close(self) -> None:
        await asyncio.gather(*(segmenter.rest() for segmenter in self._segmenters.values()))
