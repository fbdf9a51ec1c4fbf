"""Reads a server's log to tell why it failed, and whose fault that is."""
