"""The recommender example, in two real processes on loopback."""

import subprocess
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from examples import processes, recommender

from .runs import assert_same, dense_run

SIZES = ["--users", "400", "--items", "200", "--batch", "64", "--every", "20"]
PATIENCE = 10  # Most of the test's time is this wait for the lost peer.


@pytest.mark.parametrize("option", ["--processes", "--every", "--process-id"])
def test_options_that_cannot_work(option, capsys):
    with pytest.raises(SystemExit):
        recommender.parse([option, "0"])
    assert f"error: {option} " in capsys.readouterr().err


def test_a_killed_process_ends_the_other_and_a_restart_matches(tmp_path, capsys):
    folder, log = tmp_path / "checkpoints", tmp_path / "log"
    arguments = [*SIZES, "--optimizer", "adagrad", "--checkpoints", str(folder)]
    endless = [*arguments, "--steps", "1000000", "--patience", str(PATIENCE)]
    with log.open("w") as output:
        settings = {"cwd": Path(__file__).parents[2], "stdout": output, "stderr": subprocess.STDOUT}
        survivor, victim = processes.start("examples.recommender", endless, 2, **settings)
    try:
        deadline = time.monotonic() + 240
        while not (folder.exists() and any(x.name.isdigit() for x in folder.iterdir())):
            assert survivor.poll() is victim.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        victim.kill()
        assert survivor.wait(timeout=10 * PATIENCE) != 0
    finally:
        for worker in (survivor, victim):
            worker.kill()
            worker.wait()
    assert "2 processes, 2 devices" in log.read_text()

    # The restart has four devices in one process.
    done = max(int(x.name) for x in folder.iterdir() if x.name.isdigit())
    options = recommender.parse([*arguments, "--steps", str(done + 25)])
    trainer, state = recommender.train(options)
    assert f"Resuming after step {done}." in capsys.readouterr().out
    steps = [recommender.batch_at(step + 1, options) for step in range(options.steps)]
    start = jax.jit(lambda: recommender.new_params(options))()
    batches = list(map(np.stack, zip(*steps, strict=True)))
    tx = recommender.OPTIMIZERS[options.optimizer]
    unbroken, _, _ = dense_run(recommender.loss_fn, tx, start, batches)
    assert_same(trainer.params(state), unbroken, 1e-4)
