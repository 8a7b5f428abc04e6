"""One row of a structured file."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from protocol.errors import InputError
from utils.log import listed
from utils.settings import suggestion

NESTED = re.compile(r"""\s*(\[\s*[]\[{"'\d-]|\{\s*["'])""")
MAX_PYTHON_CHARS = 1 << 20  # its parser takes hundreds of bytes for each
# An item of a list, with the space after it where numpy leaves out the comma; or what is round an array.
NUMPY = re.compile(
    r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[]}\d])(?:,\s*dtype=[^)]{1,12}\)|(?<=])\))?"""
    r"""(\s+(?=['"{[\d]|array))?|array\("""
)


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]  # by `field_name`
    where: str  # "FILE, line 7"

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def lookup(self, name: str) -> Any:
        """A field's value. `meta.text` reaches into an object."""
        if name in self.fields:
            return self.fields[name]
        value: Any = self.fields
        for step in name.split("."):
            value = nested(value)
            inner = {field_name(str(key)): value[key] for key in value} if isinstance(value, dict) else {}
            if step not in inner:
                near = suggestion(name, self.fields)
                raise self.error(
                    f"there is no field {name!r}; the fields are {field_names(self.fields)}.{near}"
                )
            value = inner[step]
        return value


@dataclass(frozen=True)
class Unreadable:
    """A value that is an error only if it is asked for."""

    problem: str


def field_name(name: str) -> str:
    """A name without the case and padding that vary between exports."""
    return name.removeprefix("\ufeff").strip().lower()


def make_record(values: Mapping[str, Any], where: str) -> Record:
    fields: dict[str, Any] = {}
    for key, value in values.items():
        name = field_name(key)
        fields[name] = repeated(name) if name in fields else value
    return Record(fields, where)


def repeated(name: str) -> Unreadable:
    return Unreadable(f"two fields are named {name!r}. Rename one.")


def field_names(names: Iterable[str]) -> str:
    return listed([name[:40] for name in names], 30) or "none"


def nested(value: Any) -> Any:
    """The list or object that a table's cell holds, as JSON or as pandas prints it. Else the value itself."""
    if isinstance(value, str) and NESTED.match(value):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        if len(value) < MAX_PYTHON_CHARS and value.rstrip().endswith(("]", "}")):
            python = NUMPY.sub(lambda found: (found[1] or "") + "," * bool(found[2]), value.strip())
            faults = ValueError, RecursionError, SyntaxError, TypeError, MemoryError
            with contextlib.suppress(*faults), warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(python)
    return value


def as_rows(value: Any) -> Any:
    """An object of equal lists, as Arrow may store a list of objects, as that list. Else the value itself."""
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        with contextlib.suppress(ValueError):
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)] or value
    return value


def size_of(value: Any) -> int:
    """About how many characters it holds. A number counts as a token does."""
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, Sized) else 4 * (value is not None)
