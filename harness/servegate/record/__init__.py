"""Verdicts, measurements and the stored result: types only."""
