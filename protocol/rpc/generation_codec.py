"""Generate's and Tokenize's bytes to checked values, and back. Every decoder refuses with a QueryError."""

from protocol import wire_pb2 as wire
from protocol.errors import QueryError
from protocol.rpc.codec import REPLY, REQUEST, pack, parse, unpack
from protocol.rpc.generation import (
    LEAST_LOGPROB,
    MAX_NEW_TOKENS,
    MAX_PROMPTS,
    MAX_REPLY_TOKENS,
    Chat,
    FinishReason,
    GenerationRequest,
    Piece,
    Prompt,
    Token,
    Tokenized,
    check_prompts,
)
from protocol.synapse import MAX_MESSAGES, MAX_REPLY_BYTES, require_within


def _prompt_message(prompt: Prompt) -> wire.Prompt:
    if isinstance(prompt, Chat):
        messages = [wire.Message(role=said["role"], content=said["content"]) for said in prompt.messages]
        return wire.Prompt(chat=wire.Chat(messages=messages))
    return wire.Prompt(text=prompt) if isinstance(prompt, str) else wire.Prompt(ids=pack(prompt, "<u4"))


def _prompt(message: wire.Prompt) -> Prompt:
    if message.HasField("chat"):
        require_within("messages", len(message.chat.messages), 1, MAX_MESSAGES)
        return Chat([{"role": said.role, "content": said.content} for said in message.chat.messages])
    if message.HasField("ids"):
        return list(unpack(message.ids, "<u4", (len(message.ids) // 4,), "ids", REQUEST).tolist())
    return message.text


def encode_request(request: GenerationRequest) -> bytes:
    return wire.Generation(
        prompts=map(_prompt_message, request.prompts),
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        seed=None if request.seed is None else request.seed % (1 << 64),
        stop=request.stop,
        logprobs=request.logprobs,
        echo=request.echo,
        truncate=request.truncate,
    ).SerializeToString()


def decode_request(data: bytes) -> GenerationRequest:
    message = parse(wire.Generation, data, REQUEST)
    require_within("prompts", len(message.prompts), 1, MAX_PROMPTS)
    require_within("messages", sum(len(prompt.chat.messages) for prompt in message.prompts), 0, MAX_MESSAGES)
    request = GenerationRequest(
        [_prompt(prompt) for prompt in message.prompts],
        max_tokens=message.max_tokens if message.HasField("max_tokens") else None,
        temperature=message.temperature,
        top_p=message.top_p if message.HasField("top_p") else 1,
        seed=message.seed if message.HasField("seed") else None,
        stop=message.stop,
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        echo=message.echo,
        truncate=message.truncate,
    )
    request.check()
    return request


def _token_message(token: Token) -> wire.Token:
    top = map(_token_message, token.top)
    return wire.Token(text=token.text, special=token.special, logprob=token.logprob, top=top)


def encode_piece(piece: Piece) -> bytes:
    return wire.Piece(
        index=piece.index,
        text=piece.text,
        prompt_tokens=piece.prompt_tokens,
        new_tokens=piece.new_tokens,
        tokens=map(_token_message, piece.tokens),
        finish=piece.finish or "",
        truncated=piece.truncated,
    ).SerializeToString()


class PieceDecoder:
    """Decodes one reply's pieces, and holds the server to what was asked."""

    def __init__(self, request: GenerationRequest) -> None:
        self._request = request
        self._max_tokens = MAX_NEW_TOKENS if request.max_tokens is None else request.max_tokens
        self._bytes = self._tokens = 0
        self.unfinished = dict.fromkeys(range(len(request.prompts)), 0)  # with the tokens made for each

    def count_bytes(self, size: int) -> None:
        self._bytes += size
        require_within("bytes in the reply", self._bytes, 0, MAX_REPLY_BYTES, REPLY)

    def decode(self, data: bytes) -> Piece:
        message = parse(wire.Piece, data, REPLY)
        if message.index not in self.unfinished:
            raise QueryError(REPLY, f"a piece for prompt {message.index}, which is not being answered")
        if message.finish not in ("", *FinishReason):
            raise QueryError(REPLY, "an unknown reason to finish")
        least = self.unfinished[message.index]
        require_within("tokens made", message.new_tokens, least, self._max_tokens, REPLY)
        if message.text and not message.new_tokens and not self._request.echo:
            raise QueryError(REPLY, "text that no token spells")
        self.unfinished[message.index] = message.new_tokens
        if message.finish:
            del self.unfinished[message.index]
        return Piece(
            message.index,
            message.text,
            message.prompt_tokens,
            message.new_tokens,
            [self._token(token, may_be_first=not message.new_tokens) for token in message.tokens],
            FinishReason(message.finish) if message.finish else None,
            message.truncated,
        )

    def _token(self, message: wire.Token, *, may_be_first: bool) -> Token:
        require_within("alternatives", len(message.top), 0, self._request.logprobs or 0, REPLY)
        self._tokens += 1 + len(message.top)
        require_within("tokens in the reply", self._tokens, 0, MAX_REPLY_TOKENS, REPLY)
        logprob = None if may_be_first and not message.HasField("logprob") else _logprob(message)
        top = [Token(other.text, other.special, _logprob(other)) for other in message.top]
        return Token(message.text, message.special, logprob, top)


def _logprob(message: wire.Token) -> float:
    if not (message.HasField("logprob") and LEAST_LOGPROB <= message.logprob <= 0):
        raise QueryError(REPLY, f"a log-probability is missing, or outside {LEAST_LOGPROB:,.0f} to 0")
    return message.logprob


def encode_tokenize(prompt: Prompt, *, bos: bool) -> bytes:
    return wire.Tokenization(prompt=_prompt_message(prompt), bos=bos).SerializeToString()


def decode_tokenize(data: bytes) -> tuple[Prompt, bool]:
    message = parse(wire.Tokenization, data, REQUEST)
    prompt = _prompt(message.prompt)
    check_prompts([prompt])
    return prompt, message.bos


def encode_tokenized(tokenized: Tokenized) -> bytes:
    return wire.Tokenized(
        ids=pack(tokenized.ids, "<u4"),
        text=tokenized.text,
        window=tokenized.window,
        bos_token=tokenized.bos_token,
        eos_token=tokenized.eos_token,
    ).SerializeToString()


def decode_tokenized(data: bytes) -> Tokenized:
    message = parse(wire.Tokenized, data, REPLY)
    ids = unpack(message.ids, "<u4", (len(message.ids) // 4,), "ids", REPLY).tolist()
    return Tokenized(ids, message.text, message.window, message.bos_token, message.eos_token)
