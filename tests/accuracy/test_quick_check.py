"""A model boots and answers. Runs once for each named cell that has a quick check and nothing else."""


def test_quick_check(quick_check_outcome):
    # The server answers a few short requests rightly.
    quick_check_outcome.require("answers")
