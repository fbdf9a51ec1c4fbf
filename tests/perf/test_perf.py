"""A model still serves fast. Runs once for each workload and concurrency of each named cell.

Each line decides. Copy this test, and drop or add lines, to gate on something else.
"""


def test_perf(perf_point):
    # Each metric is within the workload's `at_least` and `at_most`.
    perf_point.require("limits")
    # Throughput, TTFT and TPOT are no worse than the baseline's noise allows.
    perf_point.require("baseline")
