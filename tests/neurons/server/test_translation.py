"""From standard tokens to a server's own and back, on vocabularies small enough to check by eye."""

import random

import numpy as np
import pytest

from neurons.server.translation import NO_TOKEN, Boundary, Phrasebook, Translator, token_ends
from protocol.synapse import MAX_PHRASE_TOKENS, Vocabulary
from protocol.vocab.segment import Segmenter
from protocol.vocab.spelling import find_spelling
from protocol.vocab.standard import is_standard, standard_vocabulary

BYTES = [bytes([byte]) for byte in range(256)]


@pytest.fixture
def standard():
    return standard_vocabulary()


def translator(*words):
    """Over single bytes, `words` and an EOS, by longest match."""
    tokens = (*BYTES, *words, b"")
    cut = Segmenter(Vocabulary(tokens)).cut
    return Translator(
        tokens, len(tokens) - 1, lambda data: [piece.token for piece in cut(data)], False
    ), tokens


def test_the_standard_vocabulary_is_gpt2s(standard):
    assert standard.encode("Hello world") == [15496, 995]
    assert standard.eos not in standard.encode("<|endoftext|>")
    assert set(BYTES) <= set(standard.tokens) and standard.tokens[standard.eos] == b""


def test_any_bytes_survive_the_standard_vocabulary(standard):
    draw, text = random.Random(0), "naïve 地球 🙂".encode()
    for data in [*(draw.randbytes(6) for _ in range(200)), *(text[at:-1] for at in range(len(text)))]:
        assert standard.decode(standard.encode_bytes(data)) == data


@pytest.mark.parametrize(
    ("letters", "piece", "data"),
    [
        (lambda text: list(("▁" + text).replace(" ", "▁")), "▁Paris", b" Paris"),
        (lambda text: list(("▁" + text).replace(" ", "▁")), "<0xE5>", b"\xe5"),
        (lambda text: list(text.encode().decode("latin-1").replace(" ", "Ġ")), "ĊĠÃ", b"\n \xc3"),
        (lambda text: list(text.encode().decode("latin-1")), "å", b"\xe5"),
        (lambda text: [word + "</w>" for word in text.split()], "&quot;</w>", b'" '),
        (lambda text: text.replace("the", "th@@ e").split(), "Par@@", b"Par"),
        (lambda text: text.replace("the", "th ##e").split(), "Paris", b" Paris"),
    ],
)
def test_a_tokenizers_spelling_is_found_from_its_pieces(letters, piece, data):
    assert find_spelling(letters).spell(piece) == data


@pytest.mark.parametrize(
    ("text", "tokens", "ends"),
    [
        ("the cat", ["the", " c", "at"], [3, 5, 7]),
        ("the cat", [" the", " cat"], [3, 7]),  # a space put in
        ("the \n\n cat", ["the", " cat"], [3, 10]),  # spaces collapsed
        ("cafe\u0301 au lait", ["caf", "é", " au", " lait"], [3, 6, 9, 14]),  # normalised
        ("a\x04\x04 word here", ["a", " word", " here"], [1, 8, 13]),  # bytes dropped
        ("an 地球 word", ["an", " ", "", " word"], [2, 3, 9, 14]),  # an unknown token
        ("ﬁ", ["f", "i"], [3, 3]),  # never back in step
        ("\x04", [], []),
    ],
)
def test_tokens_end_where_their_text_does(text, tokens, ends):
    assert token_ends(text.encode(), [token.encode() for token in tokens]).tolist() == ends


def test_phrases_spell_each_token_in_standard_tokens(standard):
    tokens = [b" Paris", b"", b" antidisestablishment", b"\xe5\x9c", b"", b"\x01" * 100]
    book = Phrasebook(tokens, eos=4)
    assert standard.decode(book.join(np.array([2, 0, 3]))) == b" antidisestablishment Paris\xe5\x9c"
    assert book.lengths[[0, 1, 5]].tolist() == [1, 0, MAX_PHRASE_TOKENS]
    assert book.first[[0, 1, 4]].tolist() == [*standard.encode(" Paris"), NO_TOKEN, standard.eos]


def test_continuations_are_the_tokens_that_go_on_past_the_bytes_seen(standard):
    tokens = [b" photo", b" photograph", b" phone", b" photos", b" photograph", b" z"]
    rest = Phrasebook(tokens, None).continuations(b" photo")
    found = {
        at: standard.tokens[token]
        for at, token in zip(rest.candidates, rest.following[rest.groups], strict=True)
    }
    assert found == {1: b"graph", 3: b"s", 4: b"graph"}


def test_a_boundary_counts_the_whole_tokens_before_it_and_the_bytes_since(standard):
    own, tokens = translator(b"New York", b" is")
    ids, boundaries = own.translate([*standard.encode("New York is"), standard.eos, *standard.encode("up")])
    assert [tokens[token] for token in ids] == [b"New York", b" is", b"", b"u", b"p"]
    assert boundaries == [Boundary(0, b"New"), *(Boundary(known, b"") for known in (1, 2, 3, 5))]


def test_no_boundary_holds_a_later_byte_or_lacks_an_earlier_one(standard):
    draw = random.Random(0)
    own, tokens = translator(b"e t", b"the ", b"he", "球 ".encode()[1:], b"at the")
    for _ in range(200):
        row = standard.encode("".join(draw.choices(["the", " ", "at", " t", "地球", "🙂", "\n"], k=12)))
        ids, boundaries = own.translate(row)
        for end, boundary in enumerate(boundaries, 1):
            known = b"".join(tokens[token] for token in ids[: boundary.known])
            assert known + boundary.seen == standard.decode(row[:end])


def test_only_gpt2s_own_tokens_go_untranslated():
    tokens = standard_vocabulary().tokens
    assert is_standard(tokens, 50_256)
    assert is_standard((*tokens, b""), 50_256)
    assert not is_standard((*tokens, b"more"), 50_256)
    assert not is_standard((tokens[1], tokens[0], *tokens[2:]), 50_256)
    assert not is_standard(tokens, 0)
