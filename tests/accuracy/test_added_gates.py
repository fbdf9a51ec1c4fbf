"""Runs once for each case of each gate that another package adds."""


def test_gate(gate_outcome):
    """A test that requires no check by name is held to all of its gate's checks."""
