"""Stands in for the atom package."""
