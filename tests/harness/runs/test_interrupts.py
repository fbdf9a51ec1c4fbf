import signal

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
