import math

import numpy as np
import pytest

from neurons.scoring.paired import RatioSums, interval


def sums_of(bits, sizes):
    sums = RatioSums()
    for part in np.array_split(np.arange(len(bits)), 3):
        sums.add(bits[part], sizes[part])
    return sums


def rows(seed, count, gap):
    random = np.random.default_rng(seed)
    sizes = random.integers(150, 300, count)
    return (gap + random.normal(0, 0.05, count)) * sizes, sizes


def deviation(bits, sizes):
    return np.std(bits - bits.sum() / sizes.sum() * sizes, ddof=1) / sizes.mean()


def width(sigma, n, alpha):
    rho = (-2 * math.log(alpha) + math.log(1 - 2 * math.log(alpha))) / 256
    return sigma * math.sqrt(2 * (n * rho + 1) * math.log(math.sqrt(n * rho + 1) / alpha) / (n * n * rho))


def test_running_sums_give_the_interval_of_the_rows_themselves():
    bits, sizes = rows(0, 100, 0.02)
    expected = bits.sum() / sizes.sum(), width(deviation(bits, sizes), 100, 0.01), 100
    assert interval([sums_of(bits, sizes)], 0.01) == pytest.approx(expected)


def test_domains_count_alike_however_many_rows_each_has():
    few, more = rows(1, 30, 0.1), rows(2, 270, -0.02)
    gap = np.mean([bits.sum() / sizes.sum() for bits, sizes in (few, more)])
    sigma = math.sqrt(300 * (deviation(*few) ** 2 / 30 + deviation(*more) ** 2 / 270) / 4)
    assert interval([sums_of(*few), sums_of(*more)], 0.05) == pytest.approx(
        (gap, width(sigma, 300, 0.05), 300)
    )


def test_there_is_no_interval_while_a_domain_has_under_two_rows():
    assert interval([sums_of(*rows(0, 100, 0)), sums_of(*rows(0, 1, 0))], 0.05) is None
