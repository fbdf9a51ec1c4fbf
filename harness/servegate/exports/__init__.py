"""Perf points in other projects' formats."""
