"""The offload gate, which proves that a KV offload tier works."""
