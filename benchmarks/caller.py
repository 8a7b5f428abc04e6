"""A validator's side of a stream, over gRPC, with no reference and no sandbox."""

from tokenizers import Tokenizer

from neurons.scoring.stream import BitCounter, play
from protocol import Dendrite
from protocol.vocab.segment import Segment


class Caller:
    """Puts one challenge to one server, as often as it is asked to, under a hotkey of its own."""

    def __init__(self, address, challenge):
        self._address, self._challenge = address, challenge
        self._dendrite = Dendrite(timeout=900)
        self._vocabulary = None

    async def prepare(self):
        """Fetch the server's tokenizer, and cut the rows with it."""
        async with self._dendrite.connect(self._address) as connection:
            self._vocabulary = await connection.vocabulary()
        tokenizer = Tokenizer.from_buffer(self._vocabulary.tokenizer_json)

        def encode(text):
            return tokenizer.encode(text, add_special_tokens=False).ids

        self.contexts = list(map(encode, self._challenge.contexts))
        self.targets = self._challenge.targets(encode)
        return self

    async def play(self, timeout=900):
        """Gives each row's bits."""
        if not self._vocabulary:
            await self.prepare()
        tokens = self._vocabulary.tokens
        counter = BitCounter([[Segment(token, len(tokens[token])) for token in row] for row in self.targets])
        async with (
            self._dendrite.connect(self._address) as connection,
            connection.stream(self._vocabulary, timeout) as stream,
        ):
            await play(stream, self._vocabulary, self._challenge.contexts, counter)
        return counter.bits
