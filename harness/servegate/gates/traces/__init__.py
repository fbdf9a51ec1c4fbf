"""The traces gate, which replays agent traces through AgentX."""
