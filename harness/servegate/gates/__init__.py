"""What a cell can be tested for. Each gate has a folder."""
