"""Runs one cell, from preflight to release."""
