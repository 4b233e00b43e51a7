"""Sparse tables under Keras's own `fit`: `KERAS_BACKEND=jax python -m examples.keras_fit`."""

import keras
import numpy as np

from jaxgraph import sparse


class SparseFit:
    """Put it before `keras.Model` among a model's bases. The model then trains as it did before.

    Between steps Keras carries its four lists of variables, and here the trainer's state travels
    in place of the first. Keras calls `state_sync` before anything reads a variable.
    """

    def make_train_function(self, force=False):
        if self.train_function is not None and not force:
            return
        if self.steps_per_execution != 1:
            raise ValueError("SparseFit takes one step a call. Compile with steps_per_execution=1.")
        trainer = sparse.Trainer.from_step(lambda state, data: self.train_step(state, data)[::-1])

        def train_function(state, batches):
            data, (fast, *others) = next(batches), state
            if others[0] is not None:
                fast = trainer.init(state, data)
                self.sparse_report = trainer.report(fast)
            fast, logs = trainer.step(fast, data)
            return logs, (fast, None, None, None)

        self.train_function, self._plain_state = train_function, trainer.train_state

    def state_sync(self):
        carried = getattr(self, "_jax_state", None)
        if carried and not self._jax_state_synced and carried.get("optimizer_variables", 0) is None:
            lists = self._plain_state(carried["trainable_variables"])
            self._jax_state = dict(zip(carried, lists, strict=True))
        super().state_sync()


class SparseSequential(SparseFit, keras.Sequential):
    pass


def new_model(kind, rows):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = kind([keras.Input((3,), dtype="int32"), layers.Embedding(rows, 16), layers.Flatten()])
    model.add(layers.Dense(1))
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
    return model


def main(rows=500_000, examples=10_000):
    ids = np.random.default_rng(0).zipf(1.3, (examples, 3)) % rows
    models = [new_model(kind, rows) for kind in (keras.Sequential, SparseSequential)]
    for model in models:
        model.fit(ids, np.sin(ids).sum(1), 64, 2, verbose=2, validation_split=0.1, shuffle=False)
    print(models[1].sparse_report)
    return models


if __name__ == "__main__":
    main()
