"""logitnet compare, and logitnet verify."""

from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from loguru import logger

from neurons.config.common import JsonFlag, Logging, UserPath
from neurons.config.compare import CompareSettings
from neurons.config.dataset import DomainDataset
from protocol.errors import InputError
from protocol.storage import require_writable, write_atomic
from utils.settings import Command

if TYPE_CHECKING:
    from neurons.compare.result import Result
    from neurons.report.details import Detail

PRIVATE = 0o600  # for a file that holds the referee's text


class Compare(CompareSettings):
    """Find which of these models, local or private servers, predicts your text best."""

    output: UserPath | None = None
    """Write the signed result here, after every challenge."""
    html: UserPath | None = None
    """Write one page that stands alone: the conclusion, the gaps and the method."""
    details: UserPath | None = None
    """Write each row's text, file and bits, for you alone. The page of --html then shows text too."""
    as_json: JsonFlag = False
    """Print the signed result in place of the conclusion."""
    logging: Logging

    def run(self) -> int:
        from neurons.compare.contest import run_comparison
        from neurons.compare.result import encode
        from neurons.views.comparison.page import comparison_page
        from neurons.views.comparison.terminal import print_result

        files = {f"--{name}": path for name in ("output", "html", "details") if (path := getattr(self, name))}
        for (flag, path), (other, second) in combinations(files.items(), 2):
            if path.resolve() == second.resolve():
                raise InputError(f"{flag} and {other} name the same file.")
        for flag, path in files.items():
            require_writable(flag, path)
        result, details = run_comparison(self, self._save, keeps_costs=bool(self.html and self.details))
        try:
            self._save(result, details, last=True)
            if self.html:
                page = comparison_page(result, details if self.details else ())
                write_atomic(self.html, page.encode(), mode=PRIVATE if self.details else 0o666)
            for path in files.values():
                logger.info(
                    f"Wrote {path}{'. Anyone can check it with logitnet verify' * (path == self.output)}"
                )
        finally:
            if self.as_json:
                print(encode(result).decode(), end="")
            else:
                print_result(result, details)
        return int(result.stopped == "failed" or any(each.verdict != "pass" for each in result.gate))

    def _save(self, result: "Result", details: "list[Detail]", *, last: bool = False) -> None:
        """A pipe or a device is written only once."""

        def is_due(path: Path) -> bool:
            return last or path.is_file() or not path.exists()

        if self.output and is_due(self.output):
            result.save(self.output)
        if self.details and is_due(self.details):
            write_atomic(self.details, "".join(each.line() for each in details).encode(), mode=PRIVATE)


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
