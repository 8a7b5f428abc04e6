"""llama.cpp's model and context, as objects that free themselves. Nothing here imports torch."""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from llama_cpp._ggml import libggml
from numpy.typing import NDArray

BATCH_TOKENS = 256
CELL_STEP = 256  # llama.cpp rounds each sequence's cache up to a multiple of this
SAFE_CHARS = 8_192  # in a much longer text, one long word overflows the stack of its tokenizer
_ERROR_LEVEL = 4
_GPU_KINDS = (1, 2)  # ggml's for a GPU with its own memory, and for one that shares the host's
_NO_DEVICES = (ctypes.c_void_p * 1)()
_ORIGINAL_WINDOW = "rope.scaling.original_context_length"

_errors: deque[str] = deque(maxlen=16)


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace"))


llama_cpp.llama_log_set(_keep_errors, ctypes.c_void_p(0))
llama_cpp.llama_backend_init()


class LlamaError(RuntimeError):
    """A call failed. The message is the first error that llama.cpp logged, which names the cause."""

    def __init__(self, otherwise: str) -> None:
        super().__init__(_errors[0].split(": ", 1)[-1].strip() if _errors else otherwise)
        _errors.clear()


class Entry(NamedTuple):
    """A token in a batch."""

    sequence: int
    position: int
    token: int
    wanted: bool  # whether the logits after it are made


class LlamaModel:
    def __init__(self, path: Path, **settings: int) -> None:
        """`settings` are fields of `llama_model_params`."""
        params = llama_cpp.llama_model_default_params()
        for name, value in settings.items():
            setattr(params, name, value)
        if not params.n_gpu_layers:  # or llama.cpp would still send large products to any GPU
            params.devices = ctypes.addressof(_NO_DEVICES)
        _errors.clear()
        pointer = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not pointer:
            raise LlamaError("llama.cpp does not read it")
        weakref.finalize(self, llama_cpp.llama_model_free, pointer)
        vocab = llama_cpp.llama_model_get_vocab(pointer)
        assert vocab
        self.pointer, self.vocab = pointer, vocab
        self.size = llama_cpp.llama_vocab_n_tokens(vocab)
        # Phi-3 and its like rotate keys in another way in a cache with more room than this.
        original = self._metadata(f"{self._metadata('general.architecture')}.{_ORIGINAL_WINDOW}")
        self.rope_switch = int(original or 0)

    def piece(self, token: int, limit: int) -> bytes:
        """A token's bytes. A special token has none, nor has one of over `limit`."""
        buffer = ctypes.create_string_buffer(limit)
        length = llama_cpp.llama_token_to_piece(self.vocab, token, buffer, limit, 0, False)
        return buffer.raw[: max(0, length)]

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """With `special`, a control token's name is that token. Nothing is added."""
        tokens: list[int] = []
        for start in range(0, len(text), SAFE_CHARS):
            data = text[start : start + SAFE_CHARS].encode()
            ids = (llama_cpp.llama_token * (3 * len(data) + 8))()  # a space may take the three bytes of ▁
            count = llama_cpp.llama_tokenize(self.vocab, data, len(data), ids, len(ids), False, special)
            if count < 0:
                raise LlamaError("llama.cpp gives more tokens than the text has bytes")
            tokens += ids[:count]
        return tokens

    def _metadata(self, key: str) -> str:
        """Empty if the file has no such key."""
        value: Any = ctypes.create_string_buffer(256)
        llama_cpp.llama_model_meta_val_str(self.pointer, key.encode(), value, len(value))
        return str(value.value, errors="replace")


def gpu_free_bytes() -> list[int]:
    """For each GPU, in llama.cpp's order. As it does, this prefers those with memory of their own."""
    libggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    found: dict[int, list[int]] = {}
    for at in range(libggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(libggml.ggml_backend_dev_get(ctypes.c_size_t(at)))
        if (kind := libggml.ggml_backend_dev_type(device)) in _GPU_KINDS:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            libggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            found.setdefault(kind, []).append(free.value)
    return found[min(found)] if found else []


def render_builtin(template: str, messages: Sequence[Mapping[str, str]], asks: bool) -> str | None:
    """A chat under a template that llama.cpp knows by name, such as `chatml`. None for any other name."""
    message = llama_cpp.llama_chat_message
    turns = (message * len(messages))(
        *(message(turn["role"].encode(), turn["content"].replace("\0", "").encode()) for turn in messages)
    )
    render: Any = partial(llama_cpp.llama_chat_apply_template, template.encode(), turns, len(turns), asks)
    if (size := render(None, 0)) < 0:
        return None
    render(text := ctypes.create_string_buffer(size), size)
    return text.raw.decode(errors="replace")


class LlamaContext:
    """A cache for parallel sequences of up to `capacity` tokens. A batch gives at most `outputs` logits."""

    def __init__(self, model: LlamaModel, sequences: int, capacity: int, outputs: int, threads: int) -> None:
        self._model = model
        self._settings = sequences, outputs, threads
        params = llama_cpp.llama_context_default_params()
        self.capacity = -(-capacity // CELL_STEP) * CELL_STEP
        self.long_rope = self.capacity > model.rope_switch
        params.n_seq_max, params.n_ctx = sequences, sequences * self.capacity
        params.n_batch = params.n_ubatch = BATCH_TOKENS
        params.n_outputs_max = outputs
        params.n_threads = params.n_threads_batch = threads
        # In a unified cache, a model that switches its RoPE with the length would go by all rows together.
        params.kv_unified = False
        pointer = llama_cpp.llama_init_from_model(model.pointer, params)
        if not pointer:
            raise LlamaError("llama.cpp cannot allocate its cache")
        weakref.finalize(self, llama_cpp.llama_free, pointer)
        batch = llama_cpp.llama_batch_ext_init(pointer)
        assert batch
        weakref.finalize(self, llama_cpp.llama_batch_ext_free, batch)
        self.pointer, self._batch = pointer, batch

    def decode(self, entries: Sequence[Entry]) -> NDArray[np.float32]:
        """Feed at most BATCH_TOKENS. Gives the logits that are wanted, in order: [wanted, vocabulary]."""
        batch = self._batch
        llama_cpp.llama_batch_ext_clear(batch)
        for sequence, position, token, wanted in entries:
            at = llama_cpp.llama_batch_ext_add_token(batch, sequence, token)
            if at < 0:
                raise LlamaError(f"llama.cpp refuses token {token}")
            llama_cpp.llama_batch_ext_set_pos(batch, at, ctypes.byref(llama_cpp.llama_pos(position)))
            llama_cpp.llama_batch_ext_set_output_logits(batch, at, wanted)
        if code := llama_cpp.llama_process(self.pointer, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise LlamaError(f"llama.cpp fails to decode, with code {code}")
        shape = sum(entry.wanted for entry in entries), self._model.size
        if not shape[0]:
            return np.empty(shape, np.float32)
        return np.array(np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.pointer), shape))

    def move(self, source: int, target: int) -> None:
        """Put one sequence in the place of another."""
        memory = llama_cpp.llama_get_memory(self.pointer)
        assert memory
        llama_cpp.llama_memory_seq_rm(memory, target, -1, -1)
        llama_cpp.llama_memory_seq_cp(memory, source, target, -1, -1)
        llama_cpp.llama_memory_seq_rm(memory, source, -1, -1)

    def state_bytes(self) -> int:
        """The size of what it holds now."""
        return int(llama_cpp.llama_state_get_size(self.pointer))

    def resized(self, capacity: int) -> "LlamaContext":
        """An empty context that is otherwise like this one."""
        sequences, outputs, threads = self._settings
        return LlamaContext(self._model, sequences, capacity, outputs, threads)

    def copy_to(self, larger: "LlamaContext") -> None:
        state = (ctypes.c_uint8 * self.state_bytes())()
        size = llama_cpp.llama_state_get_data(self.pointer, state, len(state))
        if not size or llama_cpp.llama_state_set_data(larger.pointer, state, size) != size:
            raise LlamaError("llama.cpp cannot copy its cache")
