"""A model boots and answers. Runs once for each named cell that has a quick check and nothing else."""


def test_quick_check(quick_check_outcome):
    """The server comes up, and answers a few short requests rightly."""
    assert quick_check_outcome.verdict == "passed", quick_check_outcome.cause
