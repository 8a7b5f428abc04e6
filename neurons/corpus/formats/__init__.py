"""One reader for each file format. All of them stream, and name the file and line of a fault.
A new format also needs its suffix in `kinds.KINDS`, and a case in `structured.py` or `reader.py`."""
