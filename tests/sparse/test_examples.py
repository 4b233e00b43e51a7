"""The examples that train from an unedited step."""

import pytest

from examples import dlrm

from .runs import assert_same


def test_a_dlrm_matches_its_plain_loop(by_cost):
    gaps = dlrm.main(["--rows", "50000", "--tables", "3", "--steps", "5", "--batch-size", "32"])
    assert 0 < max(gaps.values()) < 1e-4


@pytest.mark.thorough
def test_keras_fit_matches():
    from examples import keras_fit

    plain, fast = keras_fit.main(rows=300, examples=200)
    assert fast.sparse_report.sparse == ("state[0][0]",)
    assert_same(
        *([x.value for x in (*m.weights, *m.optimizer.variables)] for m in (fast, plain)), 1e-4
    )
    for name, values in plain.history.history.items():
        assert fast.history.history[name] == pytest.approx(values, rel=1e-4)
