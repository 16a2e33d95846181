"""Richardson extrapolation and the GCI, against published figures and exact power laws."""

import numpy as np
import pytest

from gpfem import richardson


def test_the_nasa_tutorial():
    """NPARC Alliance, Examining Spatial (Grid) Convergence."""
    result = richardson([1, 2, 4], [0.97050, 0.96854, 0.96178])
    assert result.kind == "monotone"
    assert result.order == pytest.approx(1.786170, abs=1e-6)
    assert result.extrapolated == pytest.approx(0.971300, abs=1e-6)
    assert result.gci == pytest.approx(0.10308e-2, abs=1e-7)
    assert "order 1.79" in str(result) and "0.103%" in str(result)


def test_celiks_example_with_unequal_ratios():
    """Celik et al. (2008), J. Fluids Eng. 130, 078001: the reattachment length."""
    result = richardson(np.array([18000, 8000, 4500]) ** -0.5, [6.063, 5.972, 5.863])
    assert result.order == pytest.approx(1.53397, abs=1e-5)
    assert result.extrapolated == pytest.approx(6.16850, abs=1e-5)
    assert result.gci == pytest.approx(2.175e-2, abs=1e-5)


def test_any_power_law_is_recovered_in_any_order():
    rng = np.random.default_rng(0)
    for _ in range(200):
        h = rng.permutation(0.1 * np.cumprod(rng.uniform(1.1, 3, rng.integers(3, 6))))
        limit, scale, order = rng.normal(), rng.choice([-3, 0.5]), rng.uniform(0.2, 5)
        result = richardson(h, limit + scale * h**order)
        assert result.order == pytest.approx(order)
        assert result.extrapolated == pytest.approx(limit, abs=1e-8)
        assert result.half_width == pytest.approx(1.25 * abs(scale) * h.min() ** order)


@pytest.mark.parametrize(
    "h, values, kind",
    [
        ([1, 2, 4], [1.0, 1.1, 0.7], "oscillating"),
        ([1, 2, 4], [1.0, 1.4, 1.5], "diverging"),
        ([1, 2, 4], [1.0, 2.0, 3.0], "diverging"),
        ([1, 2, 4], [1.0, 2.0, 2.0], "diverging"),
        ([1, 1.2, 4], np.array([1, 1.2, 4]) ** -0.2, "diverging"),  # though the changes shrink
        ([1, 2, 4], [1.0, 1 + 1e-15, 1 - 1e-15], "constant"),
        ([1, 2, 4], [0, 0, 0], "constant"),
    ],
)
def test_other_sequences_are_reported_and_get_no_order(h, values, kind):
    result = richardson(h, values)
    assert result.kind == kind and kind in str(result)
    assert np.isnan([result.order, result.extrapolated, result.gci]).all()


def test_two_meshes_take_an_assumed_order_and_a_factor_of_three():
    result = richardson([1, 2], [11, 14], order=2)
    assert (result.extrapolated, result.half_width) == pytest.approx((10, 3))


@pytest.mark.parametrize(
    "h, values, options, message",
    [
        ([1, 2], [1, 2], {}, "three or more"),
        ([1, 2, 4], [1, 2, 6], {"order": 2}, "three or more"),
        ([1, 2, 2], [1, 2, 3], {}, "differ"),
        ([0, 1, 2], [1, 2, 3], {}, "positive"),
        ([1, 2, 4], [1, 2], {}, "one finite value"),
        ([1, 2, 4], [1, 2, np.nan], {}, "one finite value"),
    ],
)
def test_invalid_input_is_reported(h, values, options, message):
    with pytest.raises(ValueError, match=message):
        richardson(h, values, **options)
