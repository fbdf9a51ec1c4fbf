"""Runs a launch: in a container or as a process. Also pulls and builds images."""
