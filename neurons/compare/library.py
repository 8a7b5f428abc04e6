"""`compare` and `verify` for notebooks and scripts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from neurons.compare.contest import run_comparison
from neurons.compare.result import Result
from neurons.compare.verification import check_result, check_text
from neurons.config.compare import CompareSettings
from neurons.config.dataset import DomainDataset

Text = str | Path | Sequence[str | Path] | Mapping[str, str | Path]


def compare(
    entrants: str | Path | Sequence[str | Path],
    text: Text | None = None,
    *,
    mcq: str | Path | None = None,
    **settings: Any,
) -> Result:
    """Run `logitnet compare`, and give its signed result. A mistake raises InputError.

    `text` is a path, a list of paths, or each domain's path by its name, and `mcq` a path to questions.
    `margin`, `baseline` and the like are the `--compare.*` flags; any other section is a dictionary, as
    `stream={"rows": 8}`.
    """
    given: dict[str, Any] = {
        "dataset." + name: value for name, value in _dataset(text or []).items() if value
    }
    given |= {"mcq": str(mcq)} if mcq else {}
    for name, value in settings.items():
        section = (
            {f"{name}.{key}": each for key, each in value.items()}
            if isinstance(value, Mapping)
            else {f"compare.{name}": value}
        )
        given |= {
            key: str(each) if isinstance(each, Path) else each
            for key, each in section.items()
            if each is not None
        }
    return run_comparison(CompareSettings.of(given | {"entrants": _listed(entrants)}))[0]


def verify(path: str | Path, text: Text | None = None) -> Result:
    """Read a result, and raise Unsound unless it holds. With `text`, its rows must stand in that text."""
    result = Result.load(path)
    check_result(result)
    if text:
        check_text(result, DomainDataset.model_validate(_dataset(text)))
    return result


def _dataset(text: Text) -> dict[str, list[str]]:
    if isinstance(text, Mapping):
        return {"domains": [f"{name}={path}" for name, path in text.items()]}
    return {"path": _listed(text)}


def _listed(given: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(given)] if isinstance(given, str | Path) else list(map(str, given))
