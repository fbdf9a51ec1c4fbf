"""Bounds on what is read, far above real use, so that a runaway file is refused quickly."""

FILE_BYTES = 1_000_000
NESTING = 32
VALUES = 500_000
"""In one file, once aliases, `extends` and `for_each` are expanded. Long text counts as several."""
CELL_VALUES = 50
"""What a cell adds to that, however little it says."""
EXTENDS = 64
EXPANSION = 256
NAME_LENGTH = 100
