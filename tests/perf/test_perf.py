"""A model still serves fast. Runs once for each workload and concurrency of each named cell."""


def test_perf(perf_point):
    """Each metric is within the cell's limits, and no worse than its baseline's noise allows."""
    assert perf_point.verdict == "passed", perf_point.cause
