"""YAML to validated, immutable cells."""
