"""Run benchmarks one after another, each in a process of its own."""

import argparse
import ast
import subprocess
import sys
from pathlib import Path

DEFAULT = ["speed", "footprint", "validator_cost"]


def main() -> int:
    sources = {file.stem: file.read_text() for file in sorted(Path(__file__).parent.glob("[a-z]*.py"))}
    known = {name: source for name, source in sources.items() if '__name__ == "__main__"' in source}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", default=DEFAULT, help=f"default: {' '.join(DEFAULT)}"
    )
    parser.add_argument("--list", action="store_true", help="name every benchmark, and run none")
    parser.add_argument("--text", help="UTF-8 text for the benchmarks that read some")
    flags = parser.parse_args()
    if flags.list:
        for name, source in known.items():
            print(f"{name:<16} {(ast.get_docstring(ast.parse(source)) or name).splitlines()[0]}")
        return 0
    if unknown := [name for name in flags.names if name not in known]:
        parser.error(f"no benchmark is called {unknown[0]}; choose from {', '.join(known)}")
    text = ["--text", flags.text] if flags.text else []
    lines = [[sys.executable, "-m", f"benchmarks.{name}", *text] for name in flags.names]
    return max(subprocess.run(line).returncode != 0 for line in lines)


if __name__ == "__main__":
    sys.exit(main())
