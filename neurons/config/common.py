"""Sections that several commands share."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from protocol.storage import home, user_path
from utils.settings import Section


def _file_name(name: str) -> str:
    if not name or name.startswith(".") or "/" in name or not name.isprintable():
        raise ValueError("must be a plain name, with no slash and no leading dot")
    return name


def _ip(text: str) -> str:
    try:
        return str(ip_address("127.0.0.1" if text == "localhost" else text))
    except ValueError:
        raise ValueError("must be an IP address") from None


DEFAULT_HOTKEY = "default"
IpAddress = Annotated[str, AfterValidator(_ip)]
FileName = Annotated[str, AfterValidator(_file_name)]
UserPath = Annotated[Path, AfterValidator(user_path)]
Port = Annotated[int, Field(ge=0, le=65535)]
Choices = Literal["auto", "letter", "cloze"]
JsonFlag = Annotated[bool, Field(alias="json")]  # declare as `as_json: JsonFlag = False`


class Logging(Section):
    debug: bool = False
    """Log more."""
    as_json: JsonFlag = False
    """Log one JSON object a line."""


class Wallet(Section):
    name: FileName = "default"
    """The wallet, a folder of hotkeys."""
    hotkey: FileName | None = None
    """The hotkey's name in the wallet; made on first use. Left out, a neuron takes one that is free."""
    path: UserPath | None = None
    """The folder of wallets, such as ~/.bittensor/wallets. Left out, it is `wallets` in LOGITNET_HOME."""

    @property
    def folder(self) -> Path:
        """Where its hotkeys lie."""
        return (self.path or home() / "wallets") / self.name / "hotkeys"


class Prometheus(Section):
    port: Port | None = None
    """Serve Prometheus metrics on this port."""
    ip: IpAddress = "127.0.0.1"
    """The address that metrics are served on."""


class Compute(Section):
    """The `neuron` section of any command that runs a model."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """Where the model runs: auto, cpu, cuda, cuda:N or mps."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto measures each speed-up against float32, and keeps those that leave a score as it is."""
    autocast: bool = False
    """Ask for half precision."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    base_model: Annotated[str, Field(min_length=1)] | None = None
    """The model that an adapter is merged into. Left out, the one that the adapter's config names."""
    bos: bool | None = None
    """Begin every row with the model's BOS token, or never. Left out, as its tokenizer does."""

    @property
    def arithmetic(self) -> str:
        """A dtype's name, "auto", or "half" under autocast, which overrules a command's usual precision."""
        return "half" if self.autocast and self.precision in ("auto", "float32") else self.precision

    @model_validator(mode="after")
    def _one_precision(self) -> Self:
        if self.autocast and self.precision == "float32" and "precision" in self.model_fields_set:
            raise ValueError("--neuron.autocast asks for half precision, and --neuron.precision for float32")
        return self


class Answering(Compute):
    """The same, where the model may be asked questions."""

    choices: Choices = "auto"
    """How it answers a question: by the letters of all the choices, or by each one's own words (cloze).
    auto takes letter where the model gets a few easy questions right that way."""
