"""The example of a backend with a Pallas kernel."""

from pathlib import Path

import jax
import numpy as np

from examples import pallas_backend
from examples import train_with_pallas as example


def test_training_runs_through_the_kernel_and_follows_the_original():
    fast, params, x, losses = example.main(steps=20)
    assert len(fast.graph(params, x).regions) == 2
    assert str(jax.make_jaxpr(jax.grad(fast))(params, x)).count("pallas_call") == 2
    np.testing.assert_allclose(losses, example.train(example.loss, params, x, 20), rtol=1e-3)
    assert losses[-1] < losses[0] / 2


def test_the_backend_is_under_forty_lines():
    assert len(Path(pallas_backend.__file__).read_text(encoding="utf-8").splitlines()) < 40
