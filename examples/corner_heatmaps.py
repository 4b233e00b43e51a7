"""Train a small CornerNet-style head with and without corner pooling, and draw its heat maps.

    python -m examples.corner_heatmaps [--steps 300] [--out corner_heatmaps.png]

Each image holds two ellipses, and the task is to mark the corners of their bounding boxes. A corner
lies on empty background, so the evidence for it is far along its row and its column. Pooling brings
that evidence to the corner; a few convolutions cannot reach it. Needs matplotlib.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from matplotlib.figure import Figure

from jaxgraph import ops

Params = dict[str, tuple[Array, Array]]

SIZE, OBJECTS, CHANNELS, BATCH = 48, 2, 8, 8
CORNERS = {"top-left": ops.top_left_pool, "bottom-right": ops.bottom_right_pool}


def scenes(key: Array, count: int) -> tuple[Array, Array, Array]:
    """Images, target heat maps, and the corners as [image, object, corner kind, (row, column)]."""
    size_key, place_key, shade_key, noise_key = jax.random.split(key, 4)
    extent = jax.random.randint(size_key, (count, OBJECTS, 2), 18, 38)
    start = jax.random.randint(place_key, extent.shape, 2, SIZE - 2 - extent)
    corners = jnp.stack([start, start + extent], axis=2)
    grid = jnp.stack(jnp.mgrid[:SIZE, :SIZE], axis=-1)[None, :, :, None]

    offset = (grid - (start + extent / 2)[:, None, None]) / (extent / 2 + 0.5)[:, None, None]
    shade = jax.random.uniform(shade_key, (count, 1, 1, OBJECTS), minval=0.3, maxval=0.7)
    images = (shade * ((offset**2).sum(-1) <= 1)).sum(-1, keepdims=True)
    images += 0.03 * jax.random.normal(noise_key, images.shape)

    distance = ((grid[..., None, :] - corners[:, None, None]) ** 2).sum(-1)
    return images, jnp.exp(-distance / 3).max(axis=3), corners


def init(key: Array) -> Params:
    shapes = {"stem": (3, 3, 1, CHANNELS), "body": (3, 3, CHANNELS, CHANNELS)}
    for corner in CORNERS:
        shapes |= {f"{corner}/{layer}": shapes["body"] for layer in ("rows", "columns", "merge")}
        shapes[f"{corner}/skip"] = (1, 1, CHANNELS, CHANNELS)
        shapes[f"{corner}/score"] = (1, 1, CHANNELS, 1)
    keys = jax.random.split(key, len(shapes))
    return {
        name: (jax.nn.initializers.he_normal()(key, shape), jnp.zeros(shape[-1]))
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def predict(params: Params, images: Array, pooling: bool) -> Array:
    """Logits of the heat maps, one channel for each kind of corner."""

    def conv(name: str, x: Array) -> Array:
        kernel, bias = params[name]
        layouts = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layouts) + bias

    features = jax.nn.relu(conv("body", jax.nn.relu(conv("stem", images))))
    logits = []
    for corner, pool in CORNERS.items():
        columns = jax.nn.relu(conv(f"{corner}/columns", features))
        rows = jax.nn.relu(conv(f"{corner}/rows", features))
        joined = pool(columns, rows) if pooling else columns + rows
        merged = conv(f"{corner}/merge", joined) + conv(f"{corner}/skip", features)
        logits.append(conv(f"{corner}/score", jax.nn.leaky_relu(merged, 0.1)))
    return jnp.concatenate(logits, axis=-1) - 4  # corners are rare, so start out doubtful


def focal_loss(logits: Array, targets: Array) -> Array:
    """CornerNet's loss, which goes easy on false alarms close to a true corner."""
    p, is_corner = jax.nn.sigmoid(logits), targets == 1
    missed = (1 - p) ** 2 * jax.nn.softplus(-logits)
    false_alarm = (1 - targets) ** 4 * p**2 * jax.nn.softplus(logits)
    return jnp.where(is_corner, missed, false_alarm).sum() / is_corner.sum()


def train(pooling: bool, steps: int) -> Params:
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 5, steps), b2=0.95)

    @jax.jit
    def step(params: Params, state: optax.OptState, key: Array) -> tuple[Params, optax.OptState]:
        images, targets, _ = scenes(key, BATCH)
        grads = jax.grad(lambda p: focal_loss(predict(p, images, pooling), targets))(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    params = init(jax.random.key(0))
    state = optimizer.init(params)
    for key in jax.random.split(jax.random.key(1), steps):
        params, state = step(params, state, key)
    return params


def share_found(logits: Array, corners: Array) -> Array:
    """The share of corners within a pixel of one of their map's strongest peaks, one an object."""
    nearby = lax.reduce_window(logits, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")
    peaks = jnp.where(logits == nearby, logits, -jnp.inf).reshape(-1, SIZE * SIZE, len(CORNERS))
    _, strongest = lax.top_k(peaks.swapaxes(1, 2), OBJECTS)
    guesses = jnp.stack(jnp.divmod(strongest, SIZE), axis=-1)
    error = jnp.abs(corners[:, :, :, None] - guesses[:, None]).max(-1)
    return (error.min(-1) <= 1).mean()


def draw(images: Array, corners: Array, logits: dict[str, Array], path: str) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained")
    for i, (scene, *panels) in enumerate(figure.subplots(3, 1 + len(logits) * len(CORNERS))):
        scene.imshow(images[i, ..., 0], cmap="gray")
        for (top, left), (bottom, right) in corners[i].tolist():
            scene.plot([left, right, right, left, left], [top, top, bottom, bottom, top], "c", lw=1)
        titles = ["image and true boxes"]
        for name, maps in logits.items():
            for kind, corner in enumerate(CORNERS):
                panel = panels[len(titles) - 1]
                heat = jax.nn.sigmoid(maps[i, ..., kind])
                shown = panel.imshow(heat, cmap="magma", vmin=0, vmax=0.8)
                rows, columns = corners[i, :, kind].T
                panel.scatter(columns, rows, s=220, facecolors="none", edgecolors="c")
                titles.append(f"{corner}\n{name}")
        for panel, title in zip([scene, *panels], titles, strict=True):
            panel.set(xticks=[], yticks=[], title=title if i == 0 else "")
    label = "predicted score; circles mark the true corners"
    figure.colorbar(shown, ax=figure.axes, location="bottom", shrink=0.4, label=label)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", default="corner_heatmaps.png")
    options = parser.parse_args()

    images, targets, corners = jax.jit(partial(scenes, count=128))(jax.random.key(2))
    logits = {}
    for name, pooling in (("with pooling", True), ("without pooling", False)):
        logits[name] = predict(train(pooling, options.steps), images, pooling)
        loss, found = focal_loss(logits[name], targets), share_found(logits[name], corners)
        print(f"{name}: held-out loss {loss:.2f}, {found:.0%} of corners found within a pixel")
    draw(images, corners, logits, options.out)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
