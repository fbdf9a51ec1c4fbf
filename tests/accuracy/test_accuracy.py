"""A model still answers correctly. Runs once for each accuracy task of each named cell.

Each line decides. Copy this test, and drop or add lines, to gate on something else.
"""


def test_accuracy(accuracy_task):
    # The score reaches the task's `threshold`.
    accuracy_task.require("threshold")
    # It is no worse than the baseline, question by question.
    accuracy_task.require("baseline")
    # Speculative decoding reaches the floors under `speculation`.
    accuracy_task.require("acceptance")
    # The answers neither loop nor run past a stop string.
    accuracy_task.require("output")
