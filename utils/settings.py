"""Typed sections become flags, environment variables, YAML keys and help.

Flags win over `LOGITNET_*` variables, which win over `--config FILE.yaml`, which wins over defaults.
"""

import argparse
import difflib
import functools
import json
import os
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, Self

import yaml
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from protocol.errors import InputError
from protocol.storage import user_path

MAX_CONFIG_BYTES = 1 << 20
MAX_INTEGER = 2**63 - 1
MAX_SHOWN_CHARS = 120
BOOLEAN_WORDS = {"true", "false", "yes", "no", "on", "off", "1", "0"}


class Section(BaseModel):
    """A group of settings. A field's docstring is its help."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )


@dataclass(frozen=True)
class Items:
    """Marks a list setting with a test for its items, by which its flag stops short of a positional.

    The test gives None for a word that could be either. Without one, the test is the list's own type.
    """

    include: Callable[[str], bool | None]


class Command(Section):
    """A command's sections and its own flags. The class docstring is its description."""

    # Placeholder to dotted setting, in order: {"MODEL": "neuron.model_name"}. Each has a flag too.
    positionals: ClassVar[dict[str, str]] = {}

    def run(self) -> int | None:
        """Do the work. Raise InputError for a user's mistake; return an exit code, or None for 0."""
        raise NotImplementedError

    @classmethod
    def parse(cls, argv: Sequence[str], prog: str = "logitnet", others: Iterable[str] = ()) -> Self:
        return cls.of(_read_flags(cls, dict(leaves(cls)), argv, prog), others)

    @classmethod
    def of(cls, values: Mapping[str, Any], others: Iterable[str] = ()) -> Self:
        """From values by their dotted names, which stand where flags would.

        `others` are the settings of other commands, which a file may hold too. They are read only for a file.
        """
        fields, flags = dict(leaves(cls)), dict(values)
        for key in flags.keys() - {*fields, "config"}:
            raise InputError(f"unknown setting {key}.{suggestion(key, fields)}")
        config = flags.pop("config", None) or os.environ.get("LOGITNET_CONFIG")
        from_file = _read_yaml(user_path(config), [*fields, *others]) if config else {}
        given = _read_environment(fields) | flags
        places = {key: where for key, (_, where) in from_file.items() if key in fields.keys() - given}
        given |= {key: from_file[key][0] for key in places}
        nested: dict[str, Any] = {}
        for key, field in fields.items():
            *sections, name = key.split(".")
            # A section starts empty, not absent, so that a missing required setting is named in full.
            branch = functools.reduce(lambda outer, section: outer.setdefault(section, {}), sections, nested)
            if key in given:
                value = _as_choice(given[key], field)
                branch[name] = [value] if _is_list(field) and not isinstance(value, list) else value
        try:
            command = cls.model_validate(nested)
        except ValidationError as error:
            where = places.get(".".join(part for part in error.errors()[0]["loc"] if isinstance(part, str)))
            raise InputError((f"{where}: " if where else "") + _explain(cls, error)) from None
        _refuse_huge(command)
        return command


def leaves(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting under `section`, by its dotted name."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from leaves(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field


def to_flags(settings: Mapping[str, Any], prefix: str = "--") -> list[str]:
    """Nested settings as a command line, for a child process."""
    flags = []
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flags += to_flags(value, f"{prefix}{name}.")
        elif value is not None:
            flags += [f"{prefix}{name}={item}" for item in (value if isinstance(value, list) else [value])]
    return flags


def describe(field: FieldInfo) -> str:
    """A setting's help, on one line."""
    return " ".join((field.description or "").split())


def default_text(field: FieldInfo) -> str:
    """A setting's default as a user would type it; empty if it has none."""
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def choices(field: FieldInfo) -> list[str]:
    return [
        str(v) for kind in _kinds(field) if typing.get_origin(kind) is Literal for v in typing.get_args(kind)
    ]


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """' Did you mean …?', or nothing when no known word is close."""
    known = list(known)
    last = word.rpartition(".")[2]
    close = (
        [name for name in known if name.endswith(f".{word}")]
        or [name for name in known if len(last) > 1 and _initials(name) == last]
        or difflib.get_close_matches(word, known, 1)
    )
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def _initials(name: str) -> str:
    """`lr` for train.learning_rate."""
    return "".join(part[:1] for part in name.rpartition(".")[2].split("_"))


def _kinds(field: FieldInfo) -> tuple[Any, ...]:
    is_union = typing.get_origin(field.annotation) in (typing.Union, types.UnionType)
    return typing.get_args(field.annotation) if is_union else (field.annotation,)


def _is_list(field: FieldInfo) -> bool:
    return any(typing.get_origin(kind) in (list, tuple) for kind in _kinds(field))


def _as_choice(value: Any, field: FieldInfo) -> Any:
    """A choice in any letter case is that choice."""
    return next((choice for choice in choices(field) if choice.lower() == str(value).strip().lower()), value)


def _refuse_huge(section: Section, prefix: str = "--") -> None:
    """Such an integer would overflow wherever it is used. A seed is only hashed."""
    for name, value in section:
        if isinstance(value, Section):
            _refuse_huge(value, f"{prefix}{name}.")
        elif isinstance(value, int) and abs(value) > MAX_INTEGER and name != "seed":
            raise InputError(f"{prefix}{name} is too large: it has {len(str(abs(value))):,} digits.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _read_flags(
    command: type[Command], fields: Mapping[str, FieldInfo], argv: Sequence[str], prog: str
) -> dict[str, Any]:
    places = [f"{name}..." if _is_list(fields[key]) else name for name, key in command.positionals.items()]
    parser = _Parser(
        prog,
        usage=" ".join([prog, *places, "[flags]"]),
        description=command.__doc__,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", metavar="FILE.yaml", help="Read settings from a YAML file.")
    placeholders = {key: name for name, key in command.positionals.items()}
    for key, field in fields.items():
        default = default_text(field)
        shape = "true|false" if bool in _kinds(field) else "|".join(choices(field))
        parser.add_argument(
            f"--{key}",
            dest=key,
            metavar=placeholders.get(key) or shape or key.rpartition(".")[2].upper(),
            help=(describe(field) + (f" Default: {default}." if default else "")).replace("%", "%%"),
            **({"nargs": "+", "action": "extend"} if _is_list(field) else {}),  # type: ignore[arg-type]
            **({"nargs": "?"} if bool in _kinds(field) else {}),  # type: ignore[arg-type]
        )
    words = _with_truth_values(argv, fields)
    flags, rest = _split(parser, words)
    if _lacks_positionals(command, fields, flags, rest):
        flags, rest = _split(parser, _with_lists_ended(words, command, fields, in_doubt=bool(rest)))
    for word in rest:
        if word.startswith("-") and not word[1:2].isdigit():
            name = word.partition("=")[0]
            raise InputError(f"unknown flag {name}.{suggestion(name.lstrip('-'), [*fields, 'config'], '--')}")
    keys = list(command.positionals.values())
    for at, key in enumerate(keys):
        count = max(1, len(rest) - len(keys[at + 1 :])) if _is_list(fields[key]) else 1
        taken, rest = rest[:count], rest[count:]
        if taken and key in flags:
            raise InputError(f"{placeholders[key]} is given twice: as {taken[0]!r} and by --{key}.")
        if taken:
            flags[key] = taken if _is_list(fields[key]) else taken[0]
    if rest:
        parser.error(f"unexpected argument {rest[0]!r}")
    return flags


def _split(parser: argparse.ArgumentParser, words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags' values, and the other words."""
    namespace, rest = parser.parse_known_args(words)
    return vars(namespace), [word for word in rest if word != "--"]


def _with_truth_values(argv: Sequence[str], fields: Mapping[str, FieldInfo]) -> list[str]:
    """A bare switch takes the next word only if it is a truth value, so it never swallows the model."""
    words = list(argv)
    for at, (word, following) in enumerate(zip(argv, [*argv[1:], ""], strict=False)):
        switch = word.startswith("--") and word[2:] in fields and bool in _kinds(fields[word[2:]])
        if switch and following.lower() not in BOOLEAN_WORDS:
            words[at] = f"{word}=true"
    return words


def _lacks_positionals(
    command: type[Command], fields: Mapping[str, FieldInfo], flags: Mapping[str, Any], rest: Sequence[str]
) -> bool:
    """Whether the line has room for another, as it always has where they are a list."""
    keys = [key for key in command.positionals.values() if key not in flags]
    return len(rest) < len(keys) or any(_is_list(fields[key]) for key in keys)


def _with_lists_ended(
    words: Sequence[str], command: type[Command], fields: Mapping[str, FieldInfo], *, in_doubt: bool
) -> list[str]:
    """A list flag keeps its first word, and those after it that pass its test. The others are positionals.

    `in_doubt` is whether it keeps a word that could be either.
    """
    lists = {key: field for key, field in fields.items() if _is_list(field)}
    flags = {f"--{key}": field for key, field in lists.items() if key not in command.positionals.values()}
    ended: list[str] = []
    flag = ""
    for word in words:
        if word.startswith("-"):
            flag = word
            ended.append(word)
        elif flag in flags and ended[-1] == flag:
            ended[-1] = f"{flag}={word}"  # in this form a flag takes no further word
        else:
            is_item = flag in flags and _is_item(word, flags[flag])
            ended.append(f"{flag}={word}" if is_item or (is_item is None and in_doubt) else word)
    return ended


def _is_item(word: str, field: FieldInfo) -> bool | None:
    for mark in field.metadata:
        if isinstance(mark, Items):
            return mark.include(word)
    try:
        TypeAdapter(field.rebuild_annotation()).validate_python([word])
    except ValidationError:
        return None  # a positional, or a mistyped item
    return True


def _read_environment(fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    """`--neuron.device` is LOGITNET_NEURON_DEVICE, or LOGITNET_NEURON__DEVICE."""
    names = {f"LOGITNET_{key.replace('.', dot).upper()}": key for key in fields for dot in ("_", "__")}
    return {key: os.environ[name] for name, key in names.items() if os.environ.get(name)}


def _read_yaml(path: Path, fields: Sequence[str]) -> dict[str, tuple[Any, str]]:
    """Each setting's value, and its file and line.

    Every value stays text, as a flag's would: YAML 1.1 reads `007` as 7 and `no` as false.
    """
    root = _compose_yaml(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(
            f"{path}, line {root.start_mark.line + 1}: expected a setting such as 'neuron.device: cpu'."
        )
    flat: dict[str, tuple[Any, str]] = {}
    branches = [("", root)]
    for prefix, branch in branches:
        for name, node in branch.value:
            where = f"{path}, line {name.start_mark.line + 1}"
            key = f"{prefix}{name.value if isinstance(name, yaml.ScalarNode) else '?'}".strip().lower()
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            example = next((known for known in fields if known.startswith(f"{key}.")), None)
            if example and isinstance(node, yaml.MappingNode):
                branches.append((f"{key}.", node))
            elif example and key not in fields:
                if not _is_unset(node):
                    raise InputError(f"{where}: {key} is a section. Give its settings, such as {example}.")
            elif key not in fields:
                inner = node.value[0][0] if isinstance(node, yaml.MappingNode) and node.value else None
                key += f".{inner.value}" if isinstance(inner, yaml.ScalarNode) else ""
                raise InputError(f"{where}: unknown setting {key}.{suggestion(key, fields)}")
            elif key in flat:
                raise InputError(f"{where}: {key} is set twice.")
            elif not all(isinstance(item, yaml.ScalarNode) for item in items):
                raise InputError(f"{where}: {key} takes a value or a list of values, with nothing nested.")
            elif not _is_unset(node):
                is_list = isinstance(node, yaml.SequenceNode)
                flat[key] = ([item.value for item in items] if is_list else node.value, where)
    return flat


def _is_unset(node: yaml.Node) -> bool:
    return node.value in ("", "null", "Null", "NULL", "~")


def _compose_yaml(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        near = suggestion(path.name, [other.name for other in path.parent.glob("*.y*ml")])
        raise InputError(f"cannot read the settings file {path}: {error.strerror}.{near}") from error
    if len(data) > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over {MAX_CONFIG_BYTES >> 20} MiB, too large for a settings file.")
    try:
        # YAML tells its encodings apart by the first four bytes, just as JSON does.
        text = data.decode(json.detect_encoding(data))
        roots = [root for root in yaml.compose_all(text, yaml.BaseLoader) if not _is_unset(root)]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8."
        ) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: YAML does not allow this control character.") from error
    except yaml.MarkedYAMLError as error:
        line, began = (mark.line + 1 if mark else 0 for mark in (error.problem_mark, error.context_mark))
        context = f" {error.context} from line {began}" if began and began != line else ""
        raise InputError(f"{path}, line {line or 1}: {error.problem}{context}.") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply for a settings file.") from None
    if len(roots) > 1:
        raise InputError(
            f"{path}, line {roots[1].start_mark.line + 1}: a second YAML document begins. "
            "A settings file holds one, so remove the --- above this line."
        )
    return roots[0] if roots else None


def _explain(command: type[Command], error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    name = next((place for place, target in command.positionals.items() if target == key), f"--{key}")
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if problem["type"] == "missing":
        return f"{name} is required."
    if isinstance(problem["input"], str):
        shown = problem["input"][:MAX_SHOWN_CHARS] + "…" * (len(problem["input"]) > MAX_SHOWN_CHARS)
        return f"{name} {shown!r}: {message[0].lower()}{message[1:]}."
    return f"{message}." if problem["type"] == "value_error" else f"{name}: {message.lower()}."
