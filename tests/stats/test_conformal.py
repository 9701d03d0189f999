import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from toposentry import ToposentryError
from toposentry.stats import conformal_p_values

scores = st.lists(st.integers(0, 8), min_size=2, max_size=30)


@given(scores, scores)
def test_p_values_follow_the_definition(batch, clean):
    expected = [(1 + sum(other >= score for other in clean)) / (1 + len(clean)) for score in batch]
    np.testing.assert_allclose(conformal_p_values(torch.tensor(batch), clean), expected)


@given(scores, st.floats(0, 1))
def test_leaving_each_score_out_keeps_the_level_despite_ties(values, alpha):
    p_values = [conformal_p_values([value], np.delete(values, row))[0] for row, value in enumerate(values)]
    assert np.mean(np.array(p_values) <= alpha) <= alpha + 1e-12


def test_nan_is_refused_rather_than_called_ordinary():
    with pytest.raises(ToposentryError, match="NaN"):
        conformal_p_values([np.nan], [1, 2])
