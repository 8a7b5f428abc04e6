"""Settings of the commands that call servers without being a neuron."""

from typing import Annotated

from pydantic import AfterValidator

from neurons.config.common import DEFAULT_HOTKEY, FileName, Wallet
from protocol.endpoint import Endpoint, is_loopback, split_address
from protocol.errors import InputError, QueryError
from protocol.identity import Hotkey, is_address


def _address(text: str) -> str:
    try:
        split_address(text)
    except QueryError:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:8091") from None
    return text


def parse_server(text: str) -> Endpoint:
    """From HOST:PORT or HOTKEY@HOST:PORT."""
    endpoint = Endpoint.parse(text)
    if "@" in text and not is_address(endpoint.hotkey or ""):
        raise InputError(
            f"{text}: what stands before the @ is not a hotkey. Copy it from the server's ready line."
        )
    try:
        split_address(endpoint.address)
    except QueryError as error:
        raise InputError(f"{error.detail}. A server is written as 203.0.113.7:8091.") from None
    return endpoint


def require_pinned(endpoint: Endpoint, answering: str) -> None:
    """Beyond loopback, private text goes only to a hotkey that the user has named."""
    if not endpoint.hotkey and not is_loopback(split_address(endpoint.address)[0]):
        raise InputError(
            f"anyone could answer at {endpoint.address}, so it is sent no text. The hotkey that answered is "
            f"{answering}. Check that with the server's owner, and write {answering}@{endpoint.address}."
        )


def _server(text: str) -> str:
    hotkey, pinned, address = text.rpartition("@")
    if pinned and not is_address(hotkey):
        raise ValueError("what stands before the @ must be a hotkey")
    return hotkey + pinned + _address(address)


def _hotkey(text: str) -> str:
    if not is_address(text):
        raise ValueError("must be a hotkey, as `logitnet wallet show` prints it")
    return text


Address = Annotated[str, AfterValidator(_address)]
ServerAddress = Annotated[str, AfterValidator(_server)]
HotkeyAddress = Annotated[str, AfterValidator(_hotkey)]


class CallerWallet(Wallet):
    hotkey: FileName | None = None
    """The hotkey to sign with. Left out, `default` if the wallet has it, or else one with no stake."""

    def signer(self) -> Hotkey:
        path = self.folder / (self.hotkey or DEFAULT_HOTKEY)
        return Hotkey.load(path) if self.hotkey or path.exists() else Hotkey.generate()
