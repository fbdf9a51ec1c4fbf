"""In a wheel, the shipped cells, tests and Dockerfiles live here. In a checkout they are at its root."""
