"""An interval must hold the true value in about 95 of 100 eval sets."""

from dataclasses import replace

import numpy as np
import pytest

from llmft.training.figures import Figure, macro_f1

TRIES = 600


def coverage(draw, truth):
    generator = np.random.default_rng(0)
    return np.mean([low <= truth <= high for low, high in (draw(generator).interval for _ in range(TRIES))])


def test_independent_rows_get_wilsons_and_students_intervals():
    assert Figure.of_values([1] * 81 + [0] * 182, range(263)).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert Figure.of_values([1] * 20, range(20)).interval == pytest.approx((0.8389, 1), abs=1e-4)
    assert Figure.of_values([2, 4, None, 6, 8, 10], range(6)).interval == pytest.approx((2.074, 9.926), abs=0.01)
    assert Figure.of_values([1, 0], [0, 0]).interval is None


def test_the_turns_of_one_row_are_not_taken_for_independent():
    def draw(generator):
        rows = np.repeat(np.arange(60), generator.integers(1, 12, 60))
        return Figure.of_values(generator.random(len(rows)) < generator.beta(0.7, 0.3, 60)[rows], rows)

    assert 0.92 < coverage(draw, 0.7) < 0.98


def test_a_paired_difference_is_narrower_than_either_figure_and_still_holds():
    def both(generator):
        ease = generator.random(200)
        return Figure.of_values(ease < 0.5, range(200)), Figure.of_values(
            ease + generator.normal(0, 0.03, 200) < 0.55, range(200)
        )

    def difference(generator):
        base, trained = both(generator)
        return trained - base

    base, trained = both(np.random.default_rng(1))
    assert np.ptp((trained - base).interval) < 0.6 * np.ptp(base.interval)
    assert 0.92 < coverage(difference, 0.05) < 0.99
    assert (base - base).interval[1] > 0


def test_macro_f1():
    assert macro_f1(list("aaabbc"), list("aabbbd")).value == pytest.approx((4 / 5 + 4 / 5 + 0 + 0) / 4)

    def draw(generator, count=400):
        labels = generator.choice(4, count, p=[0.5, 0.25, 0.15, 0.1])
        return macro_f1(labels, np.where(generator.random(count) < 0.7, labels, generator.integers(0, 4, count)))

    assert 0.92 < coverage(draw, draw(np.random.default_rng(1), 200_000).value) < 0.98


def test_an_interval_stops_at_the_lowest_possible_value():
    loss = replace(Figure.of_ratio([0.0, 0.0, 0.3], [1, 1, 1], [0, 1, 2]), least=0.0)
    assert (loss.interval[0], loss.exponential().interval[0]) == (0, 1)
    assert (loss - Figure.of_ratio([0.2] * 3, [1, 1, 1], [0, 1, 2])).interval[0] < 0
