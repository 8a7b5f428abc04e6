from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Signed(_message.Message):
    __slots__ = ("body", "network", "sender", "receiver", "time_ms", "session", "nonce", "signature")
    BODY_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    TIME_MS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    network: str
    sender: str
    receiver: str
    time_ms: int
    session: bytes
    nonce: bytes
    signature: bytes
    def __init__(self, body: _Optional[bytes] = ..., network: _Optional[str] = ..., sender: _Optional[str] = ..., receiver: _Optional[str] = ..., time_ms: _Optional[int] = ..., session: _Optional[bytes] = ..., nonce: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class HelloRequest(_message.Message):
    __slots__ = ("sender", "nonce", "wire")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    WIRE_FIELD_NUMBER: _ClassVar[int]
    sender: str
    nonce: bytes
    wire: int
    def __init__(self, sender: _Optional[str] = ..., nonce: _Optional[bytes] = ..., wire: _Optional[int] = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("model", "vocabulary_digest", "certificate", "offers", "wire")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    WIRE_FIELD_NUMBER: _ClassVar[int]
    model: str
    vocabulary_digest: bytes
    certificate: bytes
    offers: _containers.RepeatedScalarFieldContainer[str]
    wire: int
    def __init__(self, model: _Optional[str] = ..., vocabulary_digest: _Optional[bytes] = ..., certificate: _Optional[bytes] = ..., offers: _Optional[_Iterable[str]] = ..., wire: _Optional[int] = ...) -> None: ...

class Allowance(_message.Message):
    __slots__ = ("bytes_left", "cache_tokens", "window", "token_seconds")
    BYTES_LEFT_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    bytes_left: int
    cache_tokens: int
    window: int
    token_seconds: float
    def __init__(self, bytes_left: _Optional[int] = ..., cache_tokens: _Optional[int] = ..., window: _Optional[int] = ..., token_seconds: _Optional[float] = ...) -> None: ...

class Quiz(_message.Message):
    __slots__ = ("questions", "commitment", "comparison", "number")
    class Question(_message.Message):
        __slots__ = ("text", "choices")
        TEXT_FIELD_NUMBER: _ClassVar[int]
        CHOICES_FIELD_NUMBER: _ClassVar[int]
        text: str
        choices: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, text: _Optional[str] = ..., choices: _Optional[_Iterable[str]] = ...) -> None: ...
    QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    COMMITMENT_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    questions: _containers.RepeatedCompositeFieldContainer[Quiz.Question]
    commitment: bytes
    comparison: bytes
    number: int
    def __init__(self, questions: _Optional[_Iterable[_Union[Quiz.Question, _Mapping]]] = ..., commitment: _Optional[bytes] = ..., comparison: _Optional[bytes] = ..., number: _Optional[int] = ...) -> None: ...

class Sheet(_message.Message):
    __slots__ = ("method", "shares", "receipt")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    method: str
    shares: bytes
    receipt: Receipt
    def __init__(self, method: _Optional[str] = ..., shares: _Optional[bytes] = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("rows", "tokens", "next_topk", "lm_topk")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOPK_FIELD_NUMBER: _ClassVar[int]
    LM_TOPK_FIELD_NUMBER: _ClassVar[int]
    rows: int
    tokens: bytes
    next_topk: int
    lm_topk: int
    def __init__(self, rows: _Optional[int] = ..., tokens: _Optional[bytes] = ..., next_topk: _Optional[int] = ..., lm_topk: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("next", "lm")
    NEXT_FIELD_NUMBER: _ClassVar[int]
    LM_FIELD_NUMBER: _ClassVar[int]
    next: TextCausalLMNext
    lm: TextCausalLM
    def __init__(self, next: _Optional[_Union[TextCausalLMNext, _Mapping]] = ..., lm: _Optional[_Union[TextCausalLM, _Mapping]] = ...) -> None: ...

class TextCausalLMNext(_message.Message):
    __slots__ = ("k", "probabilities", "lengths", "tokens")
    K_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    k: int
    probabilities: bytes
    lengths: bytes
    tokens: bytes
    def __init__(self, k: _Optional[int] = ..., probabilities: _Optional[bytes] = ..., lengths: _Optional[bytes] = ..., tokens: _Optional[bytes] = ...) -> None: ...

class TextCausalLM(_message.Message):
    __slots__ = ("k", "probabilities", "tokens")
    K_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    k: int
    probabilities: bytes
    tokens: bytes
    def __init__(self, k: _Optional[int] = ..., probabilities: _Optional[bytes] = ..., tokens: _Optional[bytes] = ...) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("lengths", "tokens", "tokenizer_json", "undeclared_cut", "joined", "end_tokens", "has_template")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    UNDECLARED_CUT_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HAS_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    lengths: bytes
    tokens: bytes
    tokenizer_json: bytes
    undeclared_cut: bool
    joined: str
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    has_template: bool
    def __init__(self, lengths: _Optional[bytes] = ..., tokens: _Optional[bytes] = ..., tokenizer_json: _Optional[bytes] = ..., undeclared_cut: bool = ..., joined: _Optional[str] = ..., end_tokens: _Optional[_Iterable[int]] = ..., has_template: bool = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("open", "contexts", "buckets", "tokens", "claim")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    open: Signed
    contexts: Contexts
    buckets: bytes
    tokens: Tokens
    claim: Claim
    def __init__(self, open: _Optional[_Union[Signed, _Mapping]] = ..., contexts: _Optional[_Union[Contexts, _Mapping]] = ..., buckets: _Optional[bytes] = ..., tokens: _Optional[_Union[Tokens, _Mapping]] = ..., claim: _Optional[_Union[Claim, _Mapping]] = ...) -> None: ...

class Contexts(_message.Message):
    __slots__ = ("rows",)
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[Context]
    def __init__(self, rows: _Optional[_Iterable[_Union[Context, _Mapping]]] = ...) -> None: ...

class Context(_message.Message):
    __slots__ = ("text", "chat")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    text: str
    chat: Chat
    def __init__(self, text: _Optional[str] = ..., chat: _Optional[_Union[Chat, _Mapping]] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("ids", "keep")
    IDS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    ids: bytes
    keep: bytes
    def __init__(self, ids: _Optional[bytes] = ..., keep: _Optional[bytes] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("accept", "log_probabilities", "seal", "receipt")
    ACCEPT_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    accept: Signed
    log_probabilities: bytes
    seal: Signed
    receipt: Receipt
    def __init__(self, accept: _Optional[_Union[Signed, _Mapping]] = ..., log_probabilities: _Optional[bytes] = ..., seal: _Optional[_Union[Signed, _Mapping]] = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ...) -> None: ...

class Opening(_message.Message):
    __slots__ = ("vocabulary_digest", "comparison", "number", "most_bytes")
    VOCABULARY_DIGEST_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    MOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    vocabulary_digest: bytes
    comparison: bytes
    number: int
    most_bytes: int
    def __init__(self, vocabulary_digest: _Optional[bytes] = ..., comparison: _Optional[bytes] = ..., number: _Optional[int] = ..., most_bytes: _Optional[int] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("rows",)
    class Row(_message.Message):
        __slots__ = ("label", "context", "span", "microbits", "ends_turn")
        LABEL_FIELD_NUMBER: _ClassVar[int]
        CONTEXT_FIELD_NUMBER: _ClassVar[int]
        SPAN_FIELD_NUMBER: _ClassVar[int]
        MICROBITS_FIELD_NUMBER: _ClassVar[int]
        ENDS_TURN_FIELD_NUMBER: _ClassVar[int]
        label: str
        context: Context
        span: str
        microbits: int
        ends_turn: bool
        def __init__(self, label: _Optional[str] = ..., context: _Optional[_Union[Context, _Mapping]] = ..., span: _Optional[str] = ..., microbits: _Optional[int] = ..., ends_turn: bool = ...) -> None: ...
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[Claim.Row]
    def __init__(self, rows: _Optional[_Iterable[_Union[Claim.Row, _Mapping]]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("series", "signature")
    SERIES_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    series: bytes
    signature: bytes
    def __init__(self, series: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("text", "ids", "chat")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    text: str
    ids: bytes
    chat: Chat
    def __init__(self, text: _Optional[str] = ..., ids: _Optional[bytes] = ..., chat: _Optional[_Union[Chat, _Mapping]] = ...) -> None: ...

class Chat(_message.Message):
    __slots__ = ("messages",)
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    def __init__(self, messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("role", "content")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ...) -> None: ...

class Generation(_message.Message):
    __slots__ = ("prompts", "max_tokens", "temperature", "top_p", "seed", "stop", "logprobs", "echo", "truncate")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    max_tokens: int
    temperature: float
    top_p: float
    seed: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    logprobs: int
    echo: bool
    truncate: bool
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., logprobs: _Optional[int] = ..., echo: bool = ..., truncate: bool = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("index", "text", "prompt_tokens", "new_tokens", "tokens", "finish", "truncated")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    index: int
    text: str
    prompt_tokens: int
    new_tokens: int
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    finish: str
    truncated: bool
    def __init__(self, index: _Optional[int] = ..., text: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., new_tokens: _Optional[int] = ..., tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., finish: _Optional[str] = ..., truncated: bool = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("text", "special", "logprob", "top")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    special: bool
    logprob: float
    top: _containers.RepeatedCompositeFieldContainer[Token]
    def __init__(self, text: _Optional[bytes] = ..., special: bool = ..., logprob: _Optional[float] = ..., top: _Optional[_Iterable[_Union[Token, _Mapping]]] = ...) -> None: ...

class Tokenization(_message.Message):
    __slots__ = ("prompt", "bos")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    BOS_FIELD_NUMBER: _ClassVar[int]
    prompt: Prompt
    bos: bool
    def __init__(self, prompt: _Optional[_Union[Prompt, _Mapping]] = ..., bos: bool = ...) -> None: ...

class Tokenized(_message.Message):
    __slots__ = ("ids", "text", "window", "bos_token", "eos_token")
    IDS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    BOS_TOKEN_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_FIELD_NUMBER: _ClassVar[int]
    ids: bytes
    text: str
    window: int
    bos_token: str
    eos_token: str
    def __init__(self, ids: _Optional[bytes] = ..., text: _Optional[str] = ..., window: _Optional[int] = ..., bos_token: _Optional[str] = ..., eos_token: _Optional[str] = ...) -> None: ...
