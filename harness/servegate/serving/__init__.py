"""Watches a server, from its first probe to its last test."""
