"""The docker runtime."""
