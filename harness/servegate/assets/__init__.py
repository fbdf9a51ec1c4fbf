"""What a server needs on disk: weights and Python environments."""
