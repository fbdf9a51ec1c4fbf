"""What every runtime that runs a cell in its image has in common."""
