import math

import numpy as np
import pytest
from scipy.stats import binom
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression

from lorakit.data.answers import AnswerConfig, log_odds
from lorakit.inference.confidence import calibrate, calibration_error, coverage


def too_sure(count, seed=0):
    """A model's probabilities, and whether it was right."""
    random = np.random.default_rng(seed)
    odds = random.normal(4, 4, count).clip(-13, 13)
    return (1 / (1 + np.exp(-odds))).tolist(), (random.logistic(size=count) < odds / 2 - 1).tolist()


def confidences(calibration, probabilities):
    return [AnswerConfig(calibration=calibration).confidence(math.log(value)) for value in probabilities]


def test_with_many_rows_it_is_logistic_regression_and_holds_on_new_ones():
    probabilities, right = too_sure(3000)
    plain = LogisticRegression(C=1e9).fit([[log_odds(math.log(value))] for value in probabilities], right)
    found = calibrate(probabilities, right)
    assert found == pytest.approx((plain.coef_[0, 0], plain.intercept_[0]), abs=0.02)
    probabilities, right = too_sure(5000, seed=1)
    assert calibration_error(probabilities, right) > 0.15
    assert calibration_error(confidences(found, probabilities), right) < 0.03


@pytest.mark.parametrize("count", [1, 5, 300])
@pytest.mark.parametrize("outcome", ["all", "none", "reversed"])
def test_any_outcome_gives_a_rising_confidence_that_follows_it(count, outcome):
    probabilities = np.linspace(0.3, 1, count).tolist()
    right = [outcome == "all" or (outcome == "reversed" and value < 0.5) for value in probabilities]
    found = confidences(calibrate(probabilities, right), probabilities)
    assert found == sorted(found) and 0 < found[0] <= found[-1] < 1
    assert abs(np.mean(found) - np.mean(right)) < abs(np.mean(probabilities) - np.mean(right))
    assert count < 300 or abs(np.mean(found) - np.mean(right)) < 0.03


def test_without_evidence_nothing_changes():
    assert calibrate([], []) == calibrate([0.0], [False]) == (1, 0)


def test_the_calibration_error_is_that_of_scikit_learns_curve():
    probabilities, right = too_sure(2000)
    accuracy, confidence = calibration_curve(right, probabilities, n_bins=10)
    expected = np.average(abs(accuracy - confidence), weights=np.histogram(probabilities, 10, (0, 1))[0])
    assert calibration_error(probabilities, right) == pytest.approx(expected)


def test_a_threshold_promises_no_more_than_an_exact_test_would():
    assert [level["threshold"] for level in coverage([0.9] * 40, [True] * 40)] == [None, None]
    assert [level["share"] for level in coverage([0.9] * 100, [True] * 100)] == [1, 0]
    probabilities, right = map(np.array, too_sure(20_000))
    calibrated = np.array(confidences((0.5, -1), probabilities))
    [level, too_high] = coverage(calibrated, right)
    assert too_high["threshold"] is None and level["share"] > 0.1
    used = right[calibrated >= level["threshold"]]
    assert len(used) / len(right) == level["share"]
    assert 0.01 < binom.sf(used.sum() - 1, len(used), 0.95) < 0.05
