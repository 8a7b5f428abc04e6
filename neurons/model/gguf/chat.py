"""The chat template of a GGUF file, applied as llama.cpp's server applies it."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from transformers.utils.chat_template_utils import render_jinja_template

from neurons.model.failures import first_line
from neurons.model.gguf.llama import render_builtin
from protocol.errors import InputError

Messages = Sequence[Mapping[str, str]]

_MARK = "zqxjv"


class ChatTemplate:
    """`source` is Jinja, or the name of a template in llama.cpp. `bos` and `eos` are those tokens' names."""

    def __init__(self, source: str, bos: str, eos: str) -> None:
        self._source, self.bos, self._eos = source, bos, eos
        self._is_jinja = "{{" in source or "{%" in source
        self.is_known = self._is_jinja or render_builtin(source, [], False) is not None

    def render(self, messages: Messages, asks: bool) -> str:
        """Under a template that takes no system message, one joins the message after it."""
        if len(messages) > 1 and messages[0]["role"] == "system" and not self._takes_system:
            system, first, *rest = messages
            messages = [{**first, "content": f"{system['content']}\n{first['content']}"}, *rest]
        return self._apply(messages, asks)

    @cached_property
    def _takes_system(self) -> bool:
        probe = [{"role": "system", "content": _MARK}, {"role": "user", "content": "a"}]
        try:
            return _MARK in self._apply(probe, True)
        except InputError:
            return False

    def _apply(self, messages: Messages, asks: bool) -> str:
        if not self._is_jinja:
            return render_builtin(self._source, messages, asks) or ""
        try:
            rendered = render_jinja_template(
                [list(map(dict, messages))],
                chat_template=self._source,
                add_generation_prompt=asks,
                bos_token=self.bos,
                eos_token=self._eos,
            )
        except Exception as error:  # a template may raise anything
            raise InputError(f"the chat template refuses these messages: {first_line(error)}") from error
        return str(rendered[0][0])
