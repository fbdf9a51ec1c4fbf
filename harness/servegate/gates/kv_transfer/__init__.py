"""Proves that decode workers get their KV from prefill workers."""
