"""Agent trace replay, driven through AgentX."""
