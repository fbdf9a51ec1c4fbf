"""Stands in for ATOM's entry points."""
