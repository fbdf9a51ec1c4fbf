"""A model answers as well under a condition as without it. Runs once for each probe of each named cell.

Each line decides. Copy this test, and drop or add lines, to gate on something else.
"""


def test_probe(probe_outcome):
    # No condition does worse than the probe's own control.
    probe_outcome.require("control")
    # The logprobs are as near to the baseline's as the cell's noise allows.
    probe_outcome.require("baseline")
