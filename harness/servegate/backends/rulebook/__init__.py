"""The rules that a cell is held to before anything starts, by subject."""
