"""The conditioning routine against dense formulas with a pseudo-inverse."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from gpfem.gp.conditioning import Conditioning, ContradictionError

RNG = np.random.default_rng(1)
ROWS, QUERIES = RNG.standard_normal((7, 12)), RNG.standard_normal((3, 12))
EXACT_VALUE = RNG.standard_normal(12)


def condition_in_blocks(rows, values, cuts):
    """Condition a standard normal vector on ``rows @ vector = values``, in blocks."""
    conditioning = Conditioning()
    for block in np.split(np.arange(len(rows)), cuts):
        new = rows[block]
        conditioning = conditioning.add_observations(
            rows[: len(conditioning)] @ new.T, np.tril(new @ new.T), values[block]
        )
    return conditioning


@pytest.mark.parametrize("cuts", [[], [3], [1, 2, 2, 6]])
@pytest.mark.parametrize("units", [1.0, np.logspace(-9, 9, 10)[:, None]])
def test_redundant_observations_act_as_under_the_pseudo_inverse(cuts, units):
    rows = np.vstack([ROWS[:2], ROWS[0], ROWS[2:], ROWS[1] - 2 * ROWS[4], 0 * ROWS[0]])
    projector = np.linalg.pinv(rows) @ rows
    rows = units * rows
    conditioning, cross = condition_in_blocks(rows, rows @ EXACT_VALUE, cuts), rows @ QUERIES.T
    np.testing.assert_allclose(
        conditioning.weights @ cross, QUERIES @ projector @ EXACT_VALUE, atol=1e-10
    )
    expected = np.diag(QUERIES @ (np.eye(12) - projector) @ QUERIES.T)
    np.testing.assert_allclose(
        conditioning.compute_variance((QUERIES**2).sum(axis=1), cross), expected, atol=1e-10
    )


def test_factor_grows_by_blocks_into_the_cholesky_factor():
    factor = condition_in_blocks(ROWS, ROWS @ EXACT_VALUE, [2, 5]).factor
    np.testing.assert_allclose(factor, np.linalg.cholesky(ROWS @ ROWS.T), atol=1e-13)


@pytest.mark.parametrize("order", [range(7), [0, 1, 1, 2, 3, 4, 0, 5, 6]])
def test_marginal_likelihood_counts_a_repeat_once(order):
    expected = multivariate_normal(cov=ROWS @ ROWS.T).logpdf(ROWS @ EXACT_VALUE)
    rows = ROWS[list(order)]
    assert condition_in_blocks(
        rows, rows @ EXACT_VALUE, [4]
    ).log_marginal_likelihood == pytest.approx(expected)


def test_leave_one_out_is_the_standardised_prediction_error():
    expected = []
    for i in range(7):
        rest = np.delete(ROWS, i, axis=0)
        unseen = ROWS[i] - ROWS[i] @ np.linalg.pinv(rest) @ rest
        expected.append(unseen @ EXACT_VALUE / np.linalg.norm(unseen))
    np.testing.assert_allclose(
        condition_in_blocks(ROWS, ROWS @ EXACT_VALUE, [3]).leave_one_out(), expected
    )


@pytest.mark.parametrize(
    ("last", "cuts", "message"),
    [
        (ROWS[2], [], "Observation 7 contradicts observation 2.*0.001"),
        (ROWS[2], [5], "Observation 2 contradicts earlier observation 2"),
        (ROWS[0] + 5 * ROWS[3], [], "Observation 7 contradicts observation 3"),
        (0 * ROWS[0], [], "Observation 7 contradicts the prior"),
    ],
)
def test_contradiction_is_refused_by_index(last, cuts, message):
    rows = np.vstack([ROWS, last])
    with pytest.raises(ContradictionError, match=message):
        condition_in_blocks(rows, rows @ EXACT_VALUE + 1e-3 * np.eye(8)[7], cuts)


def test_indefinite_gram_matrix_is_refused():
    with pytest.raises(ValueError, match="indefinite"):
        Conditioning().add_observations(np.empty((0, 2)), np.array([[1.0, 2], [2, 1]]), np.zeros(2))
