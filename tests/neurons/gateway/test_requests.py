"""What the gateway refuses, and how it says so."""

import json

import httpx2
import pytest
from openai.types import ErrorObject, completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from neurons.gateway.errors import ApiError
from neurons.gateway.guard import MAX_BODY_BYTES
from neurons.gateway.parameters import ChatBody, CompletionBody
from tests.generation import Scripted, gateway
from tests.peers import Honest
from tests.support import run

TEXT = {"model": "best", "prompt": "x"}
CHAT = {"model": "best", "messages": [{"role": "user", "content": "x"}]}
# These change no answer.
LABELS = {
    "user",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "parallel_tool_calls",
}


def refusal(kind, body):
    with pytest.raises(ApiError) as caught:
        kind.parse(json.dumps(body).encode()).request()
    assert caught.value.status == 400 and caught.value.param in str(caught.value)
    return caught.value.param


@pytest.mark.parametrize(
    ("kind", "body", "specified"),
    [
        (CompletionBody, TEXT, completion_create_params.CompletionCreateParamsStreaming),
        (ChatBody, CHAT, chat_create_params.CompletionCreateParamsStreaming),
    ],
)
def test_every_parameter_that_openai_specifies_is_honoured_or_refused_by_name(kind, body, specified):
    others = set(specified.__annotations__) - set(kind.model_fields) - LABELS
    assert "logit_bias" in others
    for name in [*others, "top_k"]:
        assert refusal(kind, body | {name: 2}) == name
    idle = dict.fromkeys(others) | {"frequency_penalty": 0.0, "logit_bias": {}, "user": "me", "stop": None}
    assert kind.parse(json.dumps(body | idle).encode("utf-8-sig")) == kind.parse(json.dumps(body).encode())


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "0"}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 10**400}, "max_tokens"),
        ({"logprobs": True}, "logprobs"),
        ({"stop": ""}, "stop[0]"),
        ({"prompt": None}, "prompt"),
        ({"prompt": 5}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, -1]}, "prompt"),
        ({"prompt": [1 << 70]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt[0]"),
        ({"prompt": "x" * (2 << 20)}, "prompt"),
        ({"prompt": ["a", "b"], "n": 100}, "prompt"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "x", "audio": {}}]}, "messages[0].audio"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        (CHAT | {"top_logprobs": 2}, "top_logprobs"),
        (CHAT | {"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
    ],
)
def test_a_bad_value_is_refused_by_name(given, param):
    assert (
        refusal(ChatBody, given) if "messages" in given else refusal(CompletionBody, TEXT | given)
    ) == param


async def test_bad_http_gets_an_error_in_openais_shape_and_reaches_no_server(network, url):
    generator = Scripted.saying("hi")
    await network.serve(Honest(), generator=generator)

    async def unsized():
        for _ in range(5):
            yield b" " * (1 << 20)

    path = "/v1/completions"
    cases = [
        *(
            (400, "not valid JSON", path, {"content": body})
            for body in (b"", b'{"a":', b"\xff", b"[" * 99_999)
        ),
        *((400, "not valid JSON", path, {"content": b'{"prompt": %s}' % x}) for x in (b'"\\ud800"', b"NaN")),
        (400, "must be a JSON object", path, {"json": [TEXT]}),
        (400, "'model' is required", path, {"json": {"prompt": "x"}}),
        (400, "token id", "/detokenize", {"json": {"tokens": [-1]}}),
        (413, "over 4 MiB", path, {"content": b" " * (MAX_BODY_BYTES + 1)}),
        (413, "over 4 MiB", path, {"content": unsized()}),
        (404, "POST /v1/embeddings", "/v1/embeddings", {"json": TEXT}),
        (405, "POST /v1/models", "/v1/models", {"json": TEXT}),
        (403, "--gateway.host_names", path, {"json": TEXT, "headers": {"Host": "other.example"}}),
        (403, "Web pages", path, {"json": TEXT, "headers": {"Origin": "https://other.example"}}),
    ]
    async with httpx2.AsyncClient(base_url=url, timeout=60) as http:
        for status, words, where, options in cases:
            reply = await http.post(where, **options)
            assert reply.status_code == status and words in ErrorObject(**reply.json()["error"]).message
        assert not generator.requests
        assert (await http.post(path, json=TEXT)).json()["choices"][0]["text"] == "hi"


async def test_a_key_is_needed_on_every_route_and_a_listed_name_is_let_in(network):
    async with (
        gateway(network.membership, api_key="sesame", host_names=["Models.example"]) as url,
        httpx2.AsyncClient(base_url=url, headers={"Host": "models.example:80"}, timeout=60) as http,
    ):
        for given in (b"", b"Bearer wrong", b"sesame", b"Bearer s\xe9same"):
            for path in ("/v1/models", "/tokenizer_info"):
                reply = await http.get(path, headers={"Authorization": given})
                assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
        assert (await http.get("/v1/models", headers={"Authorization": "Bearer sesame"})).status_code == 200


def test_beyond_loopback_the_command_needs_a_key():
    result = run("logitnet", "gateway", "--gateway.ip=0.0.0.0", timeout=120)
    assert result.returncode == 2 and "--gateway.api_key" in result.stderr
