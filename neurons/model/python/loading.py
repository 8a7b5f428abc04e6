"""From FILE.py:Class to its back end."""

import functools
import importlib.util
import sys
import zlib
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from neurons.model.names import split_class
from neurons.model.python.backend import PythonBackend, describe
from neurons.model.python.siblings import use_siblings
from neurons.model.python.tokenizer import PredictorTokenizer
from protocol.errors import InputError
from protocol.storage import user_path


def load_predictor(name: str) -> PythonBackend:
    file, class_name = split_class(name)
    path = user_path(file).absolute()
    if not path.is_file():
        raise InputError(f"the file {file} does not exist.")
    if not class_name:
        raise InputError(
            f"{file} is a file of Python, so name the predictor's class too, as in {file}:Predictor."
        )
    try:
        with redirect_stdout(sys.stderr):  # stdout is for results
            module = _import(path)
            if not hasattr(module, class_name):
                raise InputError(f"{file} has no class {class_name}.{_classes(module)}")
            predictor = getattr(module, class_name)()
            return PythonBackend(name, path, predictor, PredictorTokenizer(name, predictor))
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise InputError(f"cannot load {name}: {describe(error, name)}.") from error


def _import(path: Path) -> ModuleType:
    """Under a name of its own, with the files beside it there to be imported."""
    use_siblings(path.parent)
    spec = importlib.util.spec_from_file_location(f"predictor_{zlib.crc32(bytes(path)):08x}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(module)["print"] = functools.partial(print, file=sys.stderr)  # in `predict` too, on any thread
    spec.loader.exec_module(module)
    return module


def _classes(module: ModuleType) -> str:
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    own = [each.__name__ for each in classes if each.__module__ == module.__name__]
    return f" It has {', '.join(own)}." if own else ""
