"""A comparison's own sections."""

from typing import Annotated, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from neurons.config.common import Answering, FileName, UserPath, Wallet
from neurons.config.dataset import DomainDataset
from protocol.synapse import MAX_CONTEXT_BYTES, MAX_ROWS, MAX_STREAM_SECONDS
from utils.settings import Command, Section

MAX_ENTRANTS = 32
MAX_DOMAINS = 32

Margin = Annotated[float, Field(gt=0, le=8)]
Confidence = Annotated[float, Field(ge=0.5, le=0.999999)]


class CompareLimits(Section):
    margin: Margin = 0.002
    """The least gap that matters, in bits per byte."""
    accuracy_margin: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The least gap in accuracy on questions that matters."""
    baseline: Annotated[str, Field(min_length=1)] | None = None
    """Exit 0 only if no other entrant is worse than this one by more than the margin."""
    confidence: Confidence = 0.95
    """The chance that all the gaps' intervals hold at once, whenever the run stops."""
    max_bytes: PositiveInt = 1_000_000
    """The most text that one entrant is shown, contexts included."""
    max_seconds: PositiveFloat | None = None
    """Stop after this long, not counting the loading of models."""


class CompareStream(Section):
    rows: Annotated[int, Field(ge=1, le=MAX_ROWS)] | None = None
    """Rows in a challenge, dealt evenly among the domains. Left out, as many as the run still needs
    and every entrant can take."""
    context_bytes: Annotated[int, Field(ge=16, le=MAX_CONTEXT_BYTES)] = 128
    """About how much an entrant reads before it predicts. Left out, a conversation keeps all its turns."""
    span_bytes: Annotated[int, Field(ge=64, le=2_048)] = 896
    """About how much text is scored in a row."""
    timeout: PositiveFloat = MAX_STREAM_SECONDS
    """The most seconds for a server's challenge, and for waiting while it is busy. Silence fails sooner."""

    @property
    def prompt_bytes(self) -> int:
        return self.context_bytes if "context_bytes" in self.model_fields_set else MAX_CONTEXT_BYTES


class CompareDataset(DomainDataset):
    reuse: bool = False
    """Send text that was sent before, as for a late vendor; or, with no text given, the built-in text."""


class RefereeWallet(Wallet):
    hotkey: FileName | None = None
    """The hotkey that calls the servers and signs the result; made on first use. Left out, `default`."""


class CompareSettings(Command):
    """Every section of a comparison."""

    positionals: ClassVar = {"ENTRANT": "entrants"}

    entrants: Annotated[
        list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=MAX_ENTRANTS)
    ]
    """Each is a model as core_server takes it, or a server: HOST:PORT, or HOTKEY@HOST:PORT."""
    mcq: UserPath | None = None
    """A file or folder of multiple-choice questions, alone or beside text."""
    compare: CompareLimits
    dataset: CompareDataset
    stream: CompareStream
    neuron: Answering
    wallet: RefereeWallet
