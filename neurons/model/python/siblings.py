"""The files beside a predictor's own, which it may import. Another predictor's may have the same names."""

import sys
from pathlib import Path
from types import ModuleType


class _Siblings:
    """`sys.modules` and `sys.path` hold those of one folder at a time, and the others' wait here."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._entry = ""  # its own in `sys.path`
        self._others: set[str] = set()  # the modules that there were before that folder's
        self._waiting: dict[Path, dict[str, ModuleType]] = {}

    def use(self, folder: Path) -> None:
        """Call it before any of a predictor's code runs, since that may import at any time."""
        if folder == self._folder:
            return
        if self._folder:
            sys.path[:] = [entry for entry in sys.path if entry is not self._entry]
            own = {name for name in sys.modules.keys() - self._others if self._lies_in(name, self._folder)}
            names = [name for name in sys.modules if name.partition(".")[0] in own]
            self._waiting[self._folder] = {name: sys.modules.pop(name) for name in names}
        self._folder, self._others = folder, set(sys.modules)
        sys.modules.update(self._waiting.pop(folder, {}))
        self._entry = f"{folder}/"
        sys.path.append(self._entry)  # last, so that no file there hides a library

    @staticmethod
    def _lies_in(name: str, folder: Path) -> bool:
        known = getattr(sys.modules[name], "__dict__", {})
        places = [known.get("__file__"), *known.get("__path__", ())] if "." not in name else []
        return any(place and Path(place).parent == folder for place in places)


use_siblings = _Siblings().use
