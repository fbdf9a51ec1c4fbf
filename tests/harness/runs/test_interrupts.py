import signal
import time

import pytest

from servegate.runner.interrupts import Interrupts


def test_a_signal_waits_for_a_step_that_must_not_be_left_half_done():
    interrupts, steps = Interrupts(), []

    def start():
        with interrupts.put_off():
            signal.raise_signal(signal.SIGTERM)
            steps.append("created")
        steps.append("waiting for it")

    with interrupts.handled(), pytest.raises(KeyboardInterrupt), interrupts.allowed():
        start()
    assert steps == ["created"]


class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_signal_that_lands_in_a_finalizer_still_ends_the_work_and_spares_its_clean_up():
    interrupts, steps = Interrupts(), []

    def work():
        try:
            Finalized()
            time.sleep(30)
            steps.append("worked on")
        finally:
            time.sleep(1.2)
            steps.append("cleaned up")

    with interrupts.handled(), pytest.raises(KeyboardInterrupt), interrupts.allowed():
        work()
    assert steps == ["cleaned up"]
