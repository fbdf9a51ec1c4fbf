"""Stands in for the sglang package."""
