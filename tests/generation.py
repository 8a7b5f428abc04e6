"""What the tests of generation share: transformers' own answers, a scripted server, and a gateway."""

import asyncio
import contextlib
import functools

from neurons.config.web import GatewaySettings
from neurons.gateway.app import serve
from neurons.gateway.router import Directory, Router
from protocol import Dendrite
from protocol.rpc.generation import FinishReason, GenerationRequest, Piece
from tests.network import model_service, serving
from utils.ports import listening_socket

CHAT_TEMPLATE = (
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('the user speaks first') }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class Twins:
    """One model as our back end, untuned, and as plain transformers."""

    def __init__(self, name):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.name = str(name)
        self.tokenizer = AutoTokenizer.from_pretrained(self.name)
        self.plain = AutoModelForCausalLM.from_pretrained(self.name, dtype="float32").eval()

    @functools.cached_property
    def backend(self):
        from neurons.config.common import Compute
        from neurons.model.loading import load_model

        return load_model(self.name, Compute(device="cpu", precision="float32"))

    def greedy(self, prompt, count):
        """The ids that `generate` adds to a text or to ids."""
        import torch

        ids = torch.tensor([self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt])
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False}
        return self.plain.generate(ids, **options)[0, ids.shape[1] :].tolist()

    def text(self, prompt, count):
        made = self.greedy(prompt, count)
        kept = [token for token in made if token != self.tokenizer.eos_token_id]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def logprobs(self, ids):
        """[len(ids), vocabulary], from one pass."""
        import torch

        with torch.no_grad():
            return self.plain(torch.tensor([ids])).logits[0, :, : len(self.tokenizer)].log_softmax(-1)


class Scripted:
    """A generator that sends these pieces or errors, and then nothing. A text is a piece of one token."""

    def __init__(self, *script):
        self.script, self.requests, self.open = script, [], 0

    @classmethod
    def saying(cls, text):
        return cls(Piece(0, text, 1, 1, finish=FinishReason.END))

    @contextlib.contextmanager
    def generate(self, request):
        self.requests.append(request)
        queue = asyncio.Queue()
        for count, item in enumerate(self.script, 1):
            queue.put_nowait(Piece(0, item, 1, count) if isinstance(item, str) else item)
        self.open += 1
        try:
            yield queue
        finally:
            self.open -= 1


async def generated(model, prompts, count):
    """The greedy text after each prompt, from a real server around a back end."""
    texts = [""] * len(prompts)
    with model_service(model) as service:
        async with (
            serving(service, generator=service.generator) as server,
            Dendrite(timeout=60).connect(server.endpoint) as connection,
        ):
            async for piece in connection.generate(GenerationRequest(prompts, count)):
                texts[piece.index] += piece.text
    return texts


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def gateway(membership, addresses=(), **settings):
    """A gateway in this process. Gives its URL, without /v1."""
    dendrite = Dendrite(timeout=60)
    router = Router(Directory(membership, dendrite, addresses), dendrite)
    with listening_socket("127.0.0.1", 0) as listener:
        task = asyncio.create_task(serve(router, GatewaySettings(**settings), listener))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
