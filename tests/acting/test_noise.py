import numpy as np
import pytest
from scipy import signal, special, stats

from covey.acting.noise import SPAN, ColoredNoise


@pytest.mark.parametrize("color", [0.5, 1, 2])
def test_each_number_is_uniform_and_the_power_falls_by_the_color(color):
    rows = ColoredNoise(0, range(200), color).rows(0, SPAN, 3).reshape(SPAN, -1)
    assert stats.kstest(rows[7], "uniform").pvalue > 0.01
    frequency, power = signal.periodogram(special.ndtri(rows), axis=0)
    slope = stats.linregress(np.log(frequency[1:-1]), np.log(power[1:-1].mean(1))).slope
    assert slope == pytest.approx(-color, abs=0.05)


def test_it_depends_on_the_step_and_the_environment_and_not_on_who_asks():
    whole = ColoredNoise(3, range(4), 1).rows(0, 3 * SPAN, 2)
    part = ColoredNoise(3, range(2, 4), 1).rows(SPAN - 5, SPAN + 9, 2)
    np.testing.assert_array_equal(part, whole[SPAN - 5 : 2 * SPAN + 4, 2:])
    assert abs(np.corrcoef(np.diff(whole[:, :2, 0], axis=0).T)[0, 1]) < 0.1
