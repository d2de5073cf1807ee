import numpy as np
import pytest

from rankwatch.state.quantiles import median, quantile


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_they_give_what_numpy_gives(dtype):
    generator = np.random.default_rng(0)
    for _ in range(300):
        values = (generator.normal(size=generator.integers(1, 9, size=generator.integers(1, 4))) * 5).astype(dtype)
        if dtype is not np.int64 and generator.random() < 0.2:
            values.flat[generator.integers(values.size)] = np.nan
        for axis in (None, 0, -1):
            np.testing.assert_array_equal(median(values, axis), np.median(values, axis), strict=True)
        for shares in (0.0, 0.25, 1.0, [0.02, 0.98]):
            np.testing.assert_allclose(quantile(values, shares), np.quantile(values, shares), atol=1e-5)


def test_the_median_of_nothing_is_nan():
    with pytest.warns(RuntimeWarning):
        assert np.isnan(median([]))
