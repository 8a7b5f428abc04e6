"""The OpenAI API over a tiny real model, through the real client, against transformers."""

import asyncio
import json

import httpx2
import openai
import pytest

from tests.generation import CHAT_TEMPLATE, Twins
from tests.network import model_service
from tests.tiny import GPT2, hub_tokenizer, tiny_model, tiny_opt

PROMPT = "The capital of France is"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好?"}]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    tokenizer = hub_tokenizer(GPT2)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    return Twins(tiny_model(tmp_path_factory.mktemp("chat"), "gpt2", tokenizer))


@pytest.fixture(autouse=True)
async def server(network, twins):
    with model_service(twins.backend) as service:
        yield await network.serve(service, generator=service.generator)


@pytest.fixture
async def http(url):
    async with httpx2.AsyncClient(base_url=url, timeout=60) as http:
        yield http


async def complete(client, prompt=PROMPT, **options):
    return await client.completions.create(model="best", prompt=prompt, **{"temperature": 0} | options)


async def events(http, path, body):
    lines = (await http.post(path, json={"model": "best", "stream": True} | body)).text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]


async def test_a_completion_is_transformers_greedy_text_streamed_or_not(client, http, twins, server):
    reply = await complete(client)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (twins.text(PROMPT, 16), "length")
    assert (reply.model, reply.system_fingerprint) == ("model", server.key)
    usage = {"prompt_tokens": 5, "completion_tokens": 16, "total_tokens": 21}
    assert reply.usage.to_dict() == usage
    body = {"prompt": PROMPT, "temperature": 0, "stream_options": {"include_usage": True}}
    *chunks, last = await events(http, "/v1/completions", body)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == reply.choices[0].text
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [
        "length"
    ]
    assert (last["choices"], last["usage"]) == ([], usage) and all(c["usage"] is None for c in chunks)


async def test_a_chat_goes_through_the_models_own_template(client, twins):
    ids = twins.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert ids.count(twins.tokenizer.eos_token_id) == 2
    options = {
        "model": "best",
        "temperature": 0,
        "max_completion_tokens": 9,
        "logprobs": True,
        "top_logprobs": 2,
    }
    reply = await client.chat.completions.create(messages=MESSAGES, **options)
    [choice] = reply.choices
    assert (choice.message.content, reply.usage.prompt_tokens) == (twins.text(ids, 9), len(ids))
    first = choice.logprobs.content[0]
    expected = twins.logprobs(ids)[-1].topk(2).values.tolist()
    assert [top.logprob for top in first.top_logprobs] == pytest.approx(expected, abs=2e-3)
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == choice.message.content

    parts = [{"type": "text", "text": text} for text in ("你", "好?")]
    same = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    async with client.chat.completions.stream(messages=same, **options) as stream:
        [streamed] = (await stream.until_done()).current_completion_snapshot.choices
    assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
    assert (streamed.finish_reason, len(streamed.logprobs.content)) == ("length", 9)

    # A reply goes back into the conversation as it came.
    await client.chat.completions.create(
        messages=[*MESSAGES, choice.message.model_dump(), MESSAGES[1]], **options
    )
    with pytest.raises(openai.BadRequestError, match="the user speaks first"):
        await client.chat.completions.create(messages=[choice.message], **options)


async def test_a_stop_string_that_spans_tokens_ends_the_text_before_it(client, twins):
    text, start = twins.text(PROMPT, 16), len(twins.text(PROMPT, 3)) - 1
    stop = text[start : start + 3]
    [choice] = (await complete(client, stop=["never", stop])).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")


async def test_special_tokens_in_a_reply_keep_their_names_and_can_stop_it(client, twins, monkeypatch):
    text, options = "[THINK]6*7[/THINK]42", {"model": "best", "messages": MESSAGES, "logprobs": True}
    ids = twins.tokenizer.encode(f"{text}<|endoftext|>")
    assert len(ids) == 7
    script = iter(ids * 2 + ids[:5])
    monkeypatch.setattr("neurons.server.generation.completion.sample", lambda *_: next(script))
    [choice] = (await client.chat.completions.create(**options)).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == text
    [choice] = (await complete(client, "", logprobs=0)).choices
    assert (choice.text, choice.logprobs.text_offset) == (text, [0, 7, 8, 9, 10, 18, 20])
    [choice] = (await client.chat.completions.create(**options, stop="[/THINK]")).choices
    assert (choice.message.content, choice.finish_reason) == ("[THINK]6*7", "stop")


async def test_labels_and_tools_that_may_not_be_called_change_no_answer(client):
    async def answer(messages=MESSAGES, **options):
        options |= {"model": "best", "messages": messages, "temperature": 0, "max_tokens": 5}
        return (await client.chat.completions.create(**options)).choices[0].message.content

    tools = [{"type": "function", "function": {"name": "add"}}]
    named = [message | {"name": "ann"} for message in MESSAGES]
    assert await answer(named, metadata={"run": "7"}, tools=tools, tool_choice="none") == await answer()
    with pytest.raises(openai.BadRequestError, match="'tools' is not supported"):
        await answer(tools=tools, tool_choice="auto")


async def test_many_prompts_many_choices_and_many_requests_at_once(client, twins):
    prompts = [PROMPT, "", "def f():<|endoftext|>"]
    expected = [twins.text(prompt or "<|endoftext|>", 16) for prompt in prompts]
    reply = await complete(client, prompts, n=2)
    assert [choice.text for choice in reply.choices] == [text for text in expected for _ in range(2)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5 + 1 + 4, 6 * 16)
    replies = await asyncio.gather(*(complete(client, prompt) for prompt in prompts * 4))
    assert [reply.choices[0].text for reply in replies] == expected * 4


@pytest.mark.slow
async def test_a_seed_repeats_a_sample_and_its_choices_differ(client, twins):
    async def texts(**options):
        return [choice.text for choice in (await complete(client, temperature=1, n=2, **options)).choices]

    first = await texts(seed=-7)
    assert first == await texts(seed=-7) and len({*first, *await texts(seed=8), *await texts()}) == 6
    assert await texts(seed=-1) != await texts(seed=-1)
    assert await texts(top_p=1e-9) == [twins.text(PROMPT, 16)] * 2


async def test_an_echo_gives_each_token_its_place_in_the_text(http):
    body = {"model": "best", "prompt": "a 地<|endoftext|>b", "max_tokens": 0, "echo": True, "logprobs": 0}
    [choice] = (await http.post("/v1/completions", json=body)).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (body["prompt"], "length")
    parts = [r"bytes:\x20\xe5", r"bytes:\x9c", r"bytes:\xb0"]
    assert choice["logprobs"]["tokens"] == ["a", *parts, "<|endoftext|>", "b"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 2, 3, 16]
    assert choice["logprobs"]["token_logprobs"][0] is choice["logprobs"]["top_logprobs"][0] is None


async def test_the_requests_of_lm_evaluation_harness_give_the_log_likelihoods_of_one_pass(http, twins):
    """As `local-completions` of version 0.4.13 sends and reads them."""

    async def encode(text):
        return (await http.post("/tokenize", json={"prompt": text, "add_special_tokens": False})).json()[
            "tokens"
        ]

    eos = (await http.get("/tokenizer_info")).json()["eos_token"]
    assert await encode(eos) == [twins.tokenizer.eos_token_id]
    context = await encode(f"{eos}{PROMPT}")
    rows = [context + twins.greedy(context, 3), await encode(f"{eos}{PROMPT} Paris, 法国")]
    text = (await http.post("/detokenize", json={"tokens": rows[1]})).json()["prompt"]
    body = {"model": "best", "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    choices = (await http.post("/v1/completions", json=body | {"prompt": rows})).json()["choices"]
    choices += (await http.post("/v1/completions", json=body | {"prompt": text})).json()["choices"]
    for choice, row, greedy in zip(choices, [*rows, rows[1]], [True, False, False], strict=True):
        own, tops = (choice["logprobs"][key][len(context) : -1] for key in ("token_logprobs", "top_logprobs"))
        expected = twins.logprobs(row)[range(len(row) - 1), row[1:]][len(context) - 1 :]
        assert own == pytest.approx(expected.tolist(), abs=2e-3)
        assert all(p == max(top.values()) for p, top in zip(own, tops, strict=True)) is greedy


@pytest.mark.slow
async def test_ids_from_the_best_servers_tokenizer_are_not_scored_by_another_model(http, network, tmp_path):
    other = Twins(tiny_opt(tmp_path / "opt"))
    with model_service(other.backend) as service:
        key = (await network.serve(service, generator=service.generator)).key
        ids = (await http.post("/tokenize", json={"prompt": PROMPT})).json()["tokens"]
        refused = await http.post("/v1/completions", json={"model": key, "prompt": ids})
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "foreign_token_ids")
        for special in (True, False):  # without its BOS, this tokenizer gives the very ids that were refused
            body = {"prompt": PROMPT, "add_special_tokens": special}
            ids = (await http.post(f"/models/{key}/tokenize", json=body)).json()["tokens"]
            assert ids == other.tokenizer.encode(PROMPT, add_special_tokens=special)
            reply = await http.post(f"/models/{key}/v1/completions", json={"prompt": ids, "temperature": 0})
            assert reply.json()["choices"][0]["text"] == other.text(PROMPT, 16)
        chat = await http.post("/v1/chat/completions", json={"model": key, "messages": MESSAGES})
        assert (chat.status_code, chat.json()["error"]["code"]) == (400, "no_chat_template")


async def test_a_prompt_over_the_window_is_named_as_openai_names_it(client):
    with pytest.raises(openai.BadRequestError, match="256 tokens, but the prompt has 300") as caught:
        await complete(client, " x" * 300, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
