"""Talks to an OpenAI-compatible server."""
