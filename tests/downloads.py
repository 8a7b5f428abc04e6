"""Fetch every hub model that the tests use: `python -m tests.downloads`."""

from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from tests.support import DISTILGPT2, GPT2, PYTHIA, SMOLLM2, SMOLLM2_INSTRUCT

TOKENIZER = [
    "config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "*.model",
]
MODEL = [*TOKENIZER, "generation_config.json", "model.safetensors"]
FILES = dict.fromkeys([GPT2, DISTILGPT2, PYTHIA, SMOLLM2, SMOLLM2_INSTRUCT], MODEL) | {
    "google-t5/t5-small": TOKENIZER
}

if __name__ == "__main__":
    disable_progress_bars()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: snapshot_download(name, allow_patterns=FILES[name]), FILES))
