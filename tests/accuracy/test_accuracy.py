"""A model still answers correctly. Runs once for each accuracy task of each named cell."""


def test_accuracy(accuracy_task):
    """The score meets the cell's threshold, and is no worse than its baseline, question by question."""
    assert accuracy_task.verdict == "passed", accuracy_task.cause
