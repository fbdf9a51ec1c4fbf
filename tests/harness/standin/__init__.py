"""A stand-in for the serving engines; see __main__.py."""
