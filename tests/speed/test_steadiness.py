import random

import pytest

from tqconf.speed.steadiness import unsteadiness


def series(speed, noise, seed):
    generator = random.Random(seed)
    return [100 * speed(run) * generator.lognormvariate(0, noise) for run in range(40)]


def alarm(rates):
    """As the case asks: in the first series, and again with the second added."""
    return unsteadiness(rates[:20]) and unsteadiness(rates)


@pytest.mark.parametrize(
    ("speed", "symptom"),
    [
        (lambda run: 1 / (1 + run / 50), "speed-decays"),
        (lambda run: 1 if run < 8 else 0.75, "speed-decays"),
        (lambda run: 0.78 if run % 9 >= 5 else 1, "speed-cycles"),
        (lambda run: 0.5 if (run + 3) % 9 >= 5 else 1, "speed-cycles"),
        (lambda run: 0.7 if run % 2 else 1, "speed-cycles"),
    ],
)
def test_fault_is_seen_through_noise(speed, symptom):
    assert {alarm(series(speed, 0.015, seed))[0] for seed in range(50)} == {symptom}


def test_cycle_is_seen_on_a_busy_machine():
    measured = "51 51 39 38 39 38 51 50 50 50 45 39 39 39 38 50 50 51 50 44 38 39 39 38 50 42 48 36 47 39 39 38 35 50"

    assert alarm([float(rate) for rate in measured.split()])[1].startswith("in every 9 runs")


@pytest.mark.parametrize(
    ("speed", "noise"),
    [(lambda run: 1, 0.2), (lambda run: 1 - run / 800, 0.03), (lambda run: 0.5 if 12 < run < 25 else 1, 0.03)],
    ids=["noisy", "warming-up", "busy-for-a-while"],
)
def test_healthy_server_raises_no_alarm(speed, noise):
    assert not any(alarm(series(speed, noise, seed)) for seed in range(500))
