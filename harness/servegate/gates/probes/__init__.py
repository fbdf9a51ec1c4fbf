"""The probes, which find what goes wrong only under some condition, and name the least of it that does."""
