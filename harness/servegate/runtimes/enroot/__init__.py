"""The enroot runtime."""
