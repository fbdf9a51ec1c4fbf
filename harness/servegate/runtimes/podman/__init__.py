"""The podman runtime."""
