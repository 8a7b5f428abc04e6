"""logitnet compare, and logitnet verify."""

from typing import ClassVar

from loguru import logger

from neurons.config.common import JsonFlag, Logging, UserPath
from neurons.config.compare import CompareSettings
from neurons.config.dataset import DomainDataset
from protocol.errors import InputError
from protocol.storage import require_writable, write_atomic
from utils.settings import Command


class Compare(CompareSettings):
    """Find which of these models, local or private servers, predicts your text best."""

    output: UserPath | None = None
    """Write the signed result here."""
    html: UserPath | None = None
    """Write one page that stands alone: the conclusion, the gaps and the method."""
    as_json: JsonFlag = False
    """Print the signed result in place of the conclusion."""
    logging: Logging

    def run(self) -> int:
        from neurons.compare.contest import run_comparison
        from neurons.compare.result import encode
        from neurons.views.comparison.page import comparison_page
        from neurons.views.comparison.terminal import print_result

        if self.output and self.html and self.output.resolve() == self.html.resolve():
            raise InputError("--output and --html name the same file.")
        require_writable("--output", self.output)
        require_writable("--html", self.html)
        result = run_comparison(self)
        try:
            if self.output:
                result.save(self.output)
                logger.info(f"Wrote {self.output}. Anyone can check it with logitnet verify")
            if self.html:
                write_atomic(self.html, comparison_page(result).encode())
                logger.info(f"Wrote {self.html}")
        finally:
            if self.as_json:
                print(encode(result).decode(), end="")
            else:
                print_result(result)
        return int(result.stopped == "failed")


class Verify(Command):
    """Check a result of logitnet compare: its signatures, and that its figures follow from them."""

    positionals: ClassVar = {"FILE": "file"}

    file: UserPath
    """The result. With --dataset.path or --dataset.domains, its rows are also looked for in that text."""
    dataset: DomainDataset
    logging: Logging

    def run(self) -> int:
        from neurons.compare.result import Result
        from neurons.compare.verification import Unsound, check_result, check_text
        from neurons.views.comparison.terminal import print_sound, print_unsound

        result, with_text = Result.load(self.file), bool(self.dataset.path or self.dataset.domains)
        try:
            check_result(result)
            if with_text:
                check_text(result, self.dataset)
        except Unsound as reason:
            print_unsound(str(reason))
            return 1
        print_sound(result, with_text)
        return 0
