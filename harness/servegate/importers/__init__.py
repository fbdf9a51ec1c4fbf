"""Turns other projects' files into cells."""
