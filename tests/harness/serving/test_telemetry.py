import threading
from types import SimpleNamespace

import pytest

from servegate.client.endpoint import Dialect
from servegate.node.gpus import Gpu, Reading
from servegate.record.activity import Counters
from servegate.record.verdict import FaultError
from servegate.runtimes.base import Exit
from servegate.serving.telemetry import POINTS, TelemetrySample, energy, timeline

from support.supervised import check_for, quiet

GPUS = {
    "gpus": [Gpu(index, "amd", "gfx950", "MI355X", 1, "") for index in range(2)],
    "source": SimpleNamespace(reading=lambda gpu: Reading(vram_used=10**9, busy=50, power_w=700)),
}


def powers(*points):
    return [
        TelemetrySample(time, Counters(), (Reading(power_w=100), Reading(power_w=w))) for time, w in points
    ]


def test_energy_follows_the_trapezoid_rule_over_all_gpus():
    figure = energy(powers((10, 100), (11, 300), (11.5, None), (13, 100)))
    assert (figure.joules, figure.mean_power_w, figure.problem) == (900, 300, None)


@pytest.mark.parametrize(
    ("points", "problem"),
    [
        ([(0, 1), (1, 1), (4.5, 1)], "gap of 3.5 s"),
        ([(0, None), (1, 1), (2, 1)], "both ends"),
        ([(0, None), (1, None)], "not every GPU"),
    ],
)
def test_incomplete_readings_give_a_problem_and_no_figure(points, problem):
    figure = energy(powers(*points))
    assert figure.joules is None
    assert problem in figure.problem


def test_an_hour_is_thinned_and_keeps_both_ends():
    samples = [
        TelemetrySample(
            50 + t, Counters(kv_use=1 / 3, prefix_hits=t, prefix_queries=9 + 4 * t, preemptions=5 + t), ()
        )
        for t in range(3601)
    ]
    line = timeline(samples)
    assert (len(line.seconds), line.seconds[0], line.seconds[-1]) == (POINTS, 0, 3600)
    last = {name: values[-1] for name, values in line.series.items()}
    assert last == {"kv_use": 0.3333, "hit_rate": 0.25, "preemptions": 3600}


def test_only_the_measured_window_counts(scenario):
    routes = scenario.server.routes
    routes["/metrics"] = (200, {"output_tokens": 1})
    with scenario.ready(**GPUS).watch(quiet, telemetry=True) as watch:
        routes["/metrics"] = (200, {"output_tokens": 100})
        with watch.measuring():
            routes["/metrics"] = (200, {"output_tokens": 130})
        routes["/metrics"] = (200, {"output_tokens": 999})
        check_for(watch, 0.3)
    activity = watch.activity()
    assert activity.counters == Counters(output_tokens=30)
    assert activity.energy.mean_power_w == 1400
    assert set(activity.timeline.series["vram_gb"]) == {2}


def test_counters_that_trail_are_waited_for(scenario):
    routes = scenario.server.routes
    routes["/metrics"] = (200, {"output_tokens": 1})
    with scenario.ready(dialect=Dialect(counter_lag=0.8)).watch(quiet) as watch, watch.measuring():
        threading.Timer(0.1, routes.update, [{"/metrics": (200, {"output_tokens": 31})}]).start()
    assert watch.activity().counters.output_tokens == 30


def test_an_engine_without_counters_is_not_waited_for(scenario):
    with scenario.ready(dialect=Dialect(counter_lag=3600)).watch(quiet) as watch, watch.measuring():
        pass
    assert watch.activity().counters == Counters()


def test_a_missed_first_reading_makes_the_growth_unavailable(scenario):
    with scenario.ready().watch(quiet) as watch, watch.measuring():
        scenario.server.routes["/metrics"] = (200, {"output_tokens": 10**6})
    assert watch.activity().counters.output_tokens is None


def test_the_timeline_survives_a_crash(scenario):
    scenario.server.routes["/metrics"] = (200, {"kv_use": 0.21})
    with (
        scenario.ready(**GPUS).watch(quiet, telemetry=True) as watch,
        pytest.raises(FaultError),
        watch.measuring(),
    ):
        check_for(watch, 60, lambda: setattr(scenario.engine, "ended", Exit(1)))
    activity = watch.activity()
    assert activity.timeline.series["kv_use"][0] == 0.21
    assert activity.energy.joules is None
