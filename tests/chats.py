"""Made-up conversations, tiny models with each family's kind of template, and what they should pay."""

import math
import random
import re

from tests.learners import write_records
from tests.peers import TRAINING_TEXT, UNSEEN_TEXT
from tests.tiny import tiny_model

SYSTEM = "You answer the customers of a bicycle shop. Be brief."
WORDS = re.findall(r"[a-z]{3,}", UNSEEN_TEXT)
_EACH = "{% for m in messages %}"
# Each with its special tokens, the first of which is its BOS and the second its EOS.
TEMPLATES = {
    "llama2": (
        ["<s>", "</s>"],
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<s>[INST] "
        "{% if loop.first and system %}<<SYS>>\n{{ system }}\n<</SYS>>\n\n{% endif %}{{ m.content }} [/INST]"
        "{% else %}{{ ' ' + m.content + ' ' }}</s>{% endif %}{% endfor %}",
    ),
    "llama3": (
        ["<|begin|>", "<|end|>", "<|eot_id|>", "<|header|>", "<|end_header|>"],
        "<|begin|>" + _EACH + "<|header|>{{ m.role }}<|end_header|>\n\n{{ m.content }}<|eot_id|>{% endfor %}",
    ),
    "gemma": (
        ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"],
        "<bos>" + _EACH + "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}"
        "{{ '\\n' + m.content }}<end_of_turn>\n{% endfor %}",
    ),
    "qwen3": (
        ["<|endoftext|>", "<|im_end|>", "<|im_start|>"],
        _EACH + "<|im_start|>{{ m.role + '\\n' }}{% if loop.last and m.role == 'assistant' %}"
        "<think>\n\n</think>\n\n{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}",
    ),
}


def conversations(count, seed=0, turns=(1, 2, 3), words=(3, 9)):
    dice = random.Random(seed)

    def said(role):
        return {
            "role": role,
            "content": " ".join(dice.choices(WORDS, k=dice.randint(*words))).capitalize() + ".",
        }

    return [
        [
            {"role": "system", "content": SYSTEM},
            *(said(role) for role in ["user", "assistant"] * dice.choice(turns)),
        ]
        for _ in range(count)
    ]


def write_chats(path, chats):
    return write_records(path, [{"messages": chat} for chat in chats])


def chat_model(folder, family):
    """Llama 2's tokenizer marks spaces, as SentencePiece does. The rest are of bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    specials, template = TEMPLATES[family]
    tokenizer = Tokenizer(models.BPE())
    if family == "llama2":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder, alphabet = (
            decoders.Metaspace(prepend_scheme="first"),
            [*map(chr, range(33, 127)), "\n"],
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TRAINING_TEXT[:60_000]], trainer)
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=specials[0], eos_token=specials[1], chat_template=template
    )
    return tiny_model(folder, "llama", wrapped, intermediate_size=32, max_position_embeddings=512)


def answer_bits(direct, messages):
    """Of the last message and its end, by `apply_chat_template` and one plain pass."""
    tokenizer = direct.tokenizer
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    start, encoded = (
        text.rindex(messages[-1]["content"]),
        tokenizer(text, add_special_tokens=False, return_offsets_mapping=True),
    )
    ids, start = encoded["input_ids"], start - (text[start - 1] == " ")  # a word's space goes with it
    first = next(at for at, (_, end) in enumerate(encoded["offset_mapping"]) if end > start)
    last = next(at for at in range(first, len(ids)) if ids[at] in tokenizer.added_tokens_decoder)
    return direct.nats(ids[: last + 1])[first - 1 :].sum() / math.log(2)


def up_to_each_answer(chat):
    return [chat[: at + 1] for at, message in enumerate(chat) if message["role"] == "assistant"]
