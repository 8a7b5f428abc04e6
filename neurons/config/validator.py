"""The validator's own sections."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from neurons.config.common import Compute, Logging, Prometheus, UserPath, Wallet
from neurons.config.dataset import ValidatorDataset
from neurons.config.network import NetworkSettings, RegistrySettings
from neurons.config.web import DashboardSettings
from protocol.errors import InputError, QueryError
from protocol.network.fields import HotkeyAddress
from protocol.synapse import (
    DEFAULT_LM_TOPK,
    DEFAULT_NEXT_TOPK,
    MAX_CONTEXT_BYTES,
    MAX_ROWS,
    STANDARD_VOCAB_SIZE,
    Query,
)
from utils.settings import Command, Section

RuleName = Literal["stream", "next"]
RANKED_BY: dict[RuleName, str] = {"stream": "stream", "next": "next"}  # the synapse of each rule
SYNAPSES = ("next", "lm", "stream")
FIRST_STEPS = 20  # a peer is asked the synapses that set no weight in this many of its steps,
SELDOM = 10  # and then in one of this many
HELD_TOKENS = 8
PROMPT_BYTES = 4_096
CHAMPION_MARGIN = 0.002
CHAMPION_ANSWERS = 5
CHAMPION_FAILURES = 3
CHAMPION_LAPSES = 0.25  # the running share of failures that bars a peer from the title
LOSER_STEPS = 20  # before a duel's loser may challenge again
LONGEST_WAIT_ROWS = 1_024  # for which a challenger may have to hold its lead
PROBATION_ANSWERS = 10
TopK = Annotated[int, Field(ge=1, le=STANDARD_VOCAB_SIZE)]


def _synapses(given: object) -> str:
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
    names = SYNAPSES if text.strip() == "all" else text.replace(",", " ").split()
    if not names or not set(names) <= set(SYNAPSES):
        raise ValueError("must be all, or some of next,lm,stream")
    return ",".join(name for name in SYNAPSES if name in names)


class ValidatorNeuron(Compute):
    rule: RuleName = "stream"
    """What drives rank and weight: exact bits per byte (stream), or the 2022 next-phrase score (next)."""
    synapses: Annotated[str, BeforeValidator(_synapses)] = ",".join(SYNAPSES)
    """Which synapses to ask at every step; they must include the rule's. Left out, a peer is asked those
    that set no weight in each of its first 20 steps, and then in one of ten."""
    allow: list[HotkeyAddress] = Field(default_factory=list)
    """Ask only the servers with these hotkeys, so that no other is sent any text."""
    validation_len: Annotated[int, Field(ge=1, le=256)] = HELD_TOKENS
    """Standard tokens held out at the end of each row."""
    champion_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of the weight that goes to the champion under the stream rule."""
    champion_margin: Annotated[float, Field(gt=0, le=24)] = CHAMPION_MARGIN
    """The bits per byte by which a challenger must be shown better, in a duel, to take the title."""
    step_seconds: NonNegativeFloat = 12
    """The least time for a step, which spares the corpus. A localnet's default is 0."""
    epoch_steps: PositiveInt = 5
    """Publish weights every this many steps, and at exit."""
    max_steps: PositiveInt | None = None
    """Exit after this many steps of this run."""
    restart: bool = False
    """Start from an empty scoreboard, keeping the old one aside."""

    def asks(self, synapse: str) -> bool:
        return synapse in self.synapses.split(",")

    @property
    def asks_every_step(self) -> bool:
        return "synapses" in self.model_fields_set

    @property
    def ranking_synapse(self) -> str:
        return RANKED_BY[self.rule]

    def allows(self, hotkey: str) -> bool:
        return not self.allow or hotkey in self.allow

    @model_validator(mode="after")
    def _rule_is_asked(self) -> Self:
        if not self.asks(self.ranking_synapse):
            raise ValueError(
                f"--neuron.synapses {self.synapses} leaves out {self.ranking_synapse}, which --neuron.rule "
                f"{self.rule} ranks by. Add it, or change the rule"
            )
        return self


class Nucleus(Section):
    topk: PositiveInt = 20
    """Peers asked in a step."""
    next_topk: TopK = DEFAULT_NEXT_TOPK
    """Phrases that TextCausalLMNext lists for a row."""
    lm_topk: TopK = DEFAULT_LM_TOPK
    """Tokens that TextCausalLM lists for a position."""


class DendriteSettings(Section):
    timeout: PositiveFloat = 12
    """Seconds to wait for a reply. A localnet scales this to the cores that its servers share."""


class StreamSettings(Section):
    rows: Annotated[int, Field(ge=2, le=256)] | None = None
    """Rows in each peer's challenge. Left out, --dataset.batch_size. Each domain gets at least two."""
    context_bytes: Annotated[int, Field(ge=16, le=MAX_CONTEXT_BYTES)] = 96
    """About how much text a server reads before it predicts. Left out, a conversation keeps up to 4 kB."""
    span_bytes: Annotated[int, Field(ge=16, le=2_048)] = 224
    """About how much text is scored in a row."""
    timeout: PositiveFloat = 60
    """Seconds for a whole challenge. A localnet scales this too."""
    reference: str = "EleutherAI/pythia-70m"
    """The small model that tells how hard each row is."""
    suspect_ratio: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """A peer under this share of the reference's bits has very likely seen the text, and earns nothing."""

    @property
    def prompt_bytes(self) -> int:
        return self.context_bytes if "context_bytes" in self.model_fields_set else PROMPT_BYTES


class ReportSettings(Section):
    path: UserPath | None = None
    """Write the JSON report here after every step."""


class TableSettings(Section):
    columns: Literal["default", "all"] = "default"
    """The default columns fit 80 characters."""


class StepSettings(Command):
    """What one step sends. A check asks every synapse, and a validator those that it is told to."""

    dataset: ValidatorDataset
    nucleus: Nucleus
    stream: StreamSettings
    dendrite: DendriteSettings

    def asks(self, synapse: str) -> bool:
        return True

    @property
    def held_tokens(self) -> int:
        return HELD_TOKENS

    @property
    def topk(self) -> tuple[int, int]:
        """Of TextCausalLMNext and TextCausalLM; 0 for one that is not asked."""
        return self.nucleus.next_topk * self.asks("next"), self.nucleus.lm_topk * self.asks("lm")

    @property
    def stream_rows(self) -> int:
        """An interval needs two rows, in each domain."""
        return max(self.stream.rows or self.dataset.batch_size, 2 * max(1, len(self.dataset.domains)))

    def require_acceptable(self) -> None:
        """Refuse now what would look like every peer's fault."""
        if self.stream_rows > MAX_ROWS:
            raise InputError(f"--dataset.domains takes at most {MAX_ROWS // 2} domains.")
        rows, positions = self.dataset.batch_size, self.dataset.block_size
        try:
            # The stream has the same limit on rows, so this serves when it alone is asked.
            Query(np.broadcast_to(0, (rows, positions)), max(1, self.topk[0]), self.topk[1]).check()
        except QueryError as error:
            raise InputError(
                f"no server would accept this batch ({error.detail}). "
                "Lower --dataset.batch_size, --dataset.block_size or --nucleus.lm_topk."
            ) from None


class ValidatorSettings(StepSettings):
    """Every section of a validator."""

    neuron: ValidatorNeuron
    table: TableSettings
    report: ReportSettings
    dashboard: DashboardSettings
    wallet: Wallet
    registry: RegistrySettings
    network: NetworkSettings
    prometheus: Prometheus
    logging: Logging

    def asks(self, synapse: str) -> bool:
        return self.neuron.asks(synapse)

    @property
    def held_tokens(self) -> int:
        return self.neuron.validation_len

    @property
    def forward_synapses(self) -> list[str]:
        return [name for name, k in zip(("TextCausalLMNext", "TextCausalLM"), self.topk, strict=True) if k]

    @property
    def losses(self) -> list[str]:
        """The losses that a step's query yields."""
        lm = self.asks("lm")
        asked = {"nLoss": self.asks("next"), "nvLoss": self.asks("next"), "vLoss": lm}
        return [name for name, yes in (asked | {"sLoss": lm and self.dataset.block_size > 1}).items() if yes]
