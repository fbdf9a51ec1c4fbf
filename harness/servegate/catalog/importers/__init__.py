"""Turns other projects' cell definitions into ours."""
