"""Measurements behind the figures in docs/. `python -m benchmarks` runs those of speed and cost;
`python -m benchmarks --list` names them all, and `python -m benchmarks.NAME --help` describes one."""
