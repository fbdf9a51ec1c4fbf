"""The offload tiers: each gives an engine one budget of host memory, in its own unit."""
