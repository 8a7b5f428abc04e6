"""The bodies of requests, checked. A parameter is honoured, or refused by name."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from neurons.gateway.errors import ApiError
from protocol.errors import QueryError
from protocol.rpc import generation
from protocol.rpc.generation import Chat, GenerationRequest, Prompt

ANY = object()
RANDOM_SEED = -1  # as llama.cpp and vLLM take it

TokenLimit = Annotated[int, Field(ge=0, le=generation.MAX_NEW_TOKENS)]
TopCount = Annotated[int, Field(ge=0, le=generation.MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=generation.MAX_STOP_CHARS)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    """A text or a list of token ids is one prompt."""
    if not isinstance(value, str | list):
        raise ValueError("must be a text, a list of token ids, or a list of either")
    return [value] if isinstance(value, str) or (value and type(value[0]) is int) else value


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise ValueError("only parts of type 'text' are supported")
    return "".join(texts)


class Body(BaseModel):
    """A JSON object, in which null means left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # Parameters that are not implemented, each with the values at which it asks for nothing.
    idle: ClassVar[dict[str, list[Any]]] = {}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(pydantic_core.from_json(data.decode("utf-8-sig"), allow_inf_nan=False))
        except ValidationError as error:
            raise _refusal(error.errors(include_input=False)[0]) from None
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None

    @model_validator(mode="before")
    @classmethod
    def _without_idle(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        for name, values in cls.idle.items():
            if given.get(name) not in (None, *values) and ANY not in values:
                message = f"'{name}' is not supported, except as {json.dumps(values[0])}."
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        return {name: value for name, value in given.items() if value is not None and name not in cls.idle}


def _refusal(error: pydantic_core.ErrorDetails) -> ApiError:
    # pydantic adds to the path the member of a union that it tried.
    steps = [step for step in error["loc"] if step not in ("str", "list[int]")]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in steps)[1:]
    if error["type"] == "extra_forbidden":
        return ApiError(400, f"'{param}' is not supported.", param=param, code="unsupported_parameter")
    if error["type"] == "missing":
        return ApiError(400, f"'{param}' is required.", param=param, code="missing_required_parameter")
    reason = error["msg"].removeprefix("Value error, ")
    subject = f"'{param}'" if param else "body"
    return ApiError(400, f"Invalid {subject}: {reason}.", param=param or None, code="invalid_value")


class StreamOptions(Body):
    idle: ClassVar = {"include_obfuscation": [False]}

    include_usage: bool = False


class GenerationBody(Body):
    """What completions and chat completions share."""

    idle: ClassVar = {
        "frequency_penalty": [0],
        "logit_bias": [{}],
        "min_p": [0],
        "presence_penalty": [0],
        "repetition_penalty": [1],
        "top_k": [0, -1],
        "user": [ANY],
    }

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=generation.MAX_PROMPTS)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[list[Stop], Field(max_length=generation.MAX_STOPS), BeforeValidator(_as_list)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None

    def request(self) -> GenerationRequest:
        """The call that a server is sent. Each prompt is in it `n` times."""
        raise NotImplementedError

    def _request(
        self, param: str, prompts: list[Prompt], max_tokens: int | None, logprobs: int | None, echo: bool
    ) -> GenerationRequest:
        if self.stream_options and not self.stream:
            raise ApiError(400, "'stream_options' needs 'stream' to be true.", param="stream_options")
        repeated = [prompt for prompt in prompts for _ in range(self.n)]
        seed = None if self.seed == RANDOM_SEED else self.seed
        request = GenerationRequest(
            repeated, max_tokens, self.temperature, self.top_p, seed, self.stop, logprobs, echo
        )
        try:
            request.check()
        except QueryError as error:
            counted = ", with each prompt counted 'n' times" * (self.n > 1)
            raise ApiError(400, f"Invalid '{param}'{counted}: {error.detail}.", param=param) from None
        return request


class CompletionBody(GenerationBody):
    idle: ClassVar = GenerationBody.idle | {"best_of": [1], "suffix": [""]}

    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]],
        Field(min_length=1, max_length=generation.MAX_PROMPTS, fail_fast=True),
        BeforeValidator(_as_prompts),
    ]
    max_tokens: TokenLimit = 16
    logprobs: TopCount | None = None
    echo: bool = False

    def request(self) -> GenerationRequest:
        return self._request("prompt", list(self.prompt), self.max_tokens, self.logprobs, self.echo)


class Message(Body):
    idle: ClassVar = {"tool_calls": [[]], "annotations": [[]], "name": [ANY]}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_as_text)]


class ChatBody(GenerationBody):
    idle: ClassVar = GenerationBody.idle | {
        "function_call": ["none", "auto"],
        "functions": [[]],
        "metadata": [ANY],
        "modalities": [["text"]],
        "parallel_tool_calls": [ANY],
        "prompt_cache_key": [ANY],
        "prompt_cache_retention": [ANY],
        "response_format": [{"type": "text"}],
        "safety_identifier": [ANY],
        "service_tier": ["auto", "default"],
        "store": [False],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
    }

    messages: Annotated[
        list[Message], Field(min_length=1, max_length=generation.MAX_MESSAGES, fail_fast=True)
    ]
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_forbidden_tools(cls, given: Any) -> Any:
        """Tools that the model may not call ask for nothing."""
        for choice, tools in {"tool_choice": "tools", "function_call": "functions"}.items():
            if isinstance(given, dict) and given.get(choice) == "none":
                given = given | {tools: None}
        return given

    def request(self) -> GenerationRequest:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError(400, "'max_tokens' and 'max_completion_tokens' differ.", param="max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", param="top_logprobs")
        roles = {"developer": "system"}
        chat = Chat([{"role": roles.get(m.role, m.role), "content": m.content} for m in self.messages])
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self._request("messages", [chat], next(iter(limits), None), logprobs, echo=False)


class TokenizeBody(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]
