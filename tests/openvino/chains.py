"""Running many short chains of steps in one engine, and judging each by XLA's steps one by one."""

import functools
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgraph as jg

from .checks import spy
from .steps import BOOL, FLOAT, INT

# What a step's result may be off by, as a share of its size and in absolute terms.
ERRORS = {
    "exact": (0, 0),
    "rounds": (3e-7, 0),
    "function": (2e-5, 0),
    "softmax": (2e-5, 3e-38),
    "kernel": (2e-5, 3e-6),
    "sums": (2e-6, 0),
}
_TINY = np.finfo(np.float32).tiny
_BELOW_HALF = np.nextafter(np.float32(0.5), np.float32(0))
_EDGES = {
    FLOAT: np.float32([0, 1, 0.5, _BELOW_HALF, 2.5, 3, 18, 41, 87, 1e-12, 2**23 + 1, 1.7e9]),
    INT: np.int32([0, 1, 2, 7, 2**23 - 1, 2**24 + 1, 123456789, 2**31 - 1]),
}
# Numbers that OpenVINO's patterns look for, near misses of them, and masks.
_EDGE_CONSTANTS = {
    FLOAT: np.float32([0, 1, 1, 1, 2, 3, 6, 0.5, 1 / 6, 1.0001, 1e-9, 18, 1.7e9, np.inf]),
    INT: _EDGES[INT],
}
_KINDS = ("signed", "positive", "whole", "negative", "edges", "nan", "inf", "-inf")
_NUDGES = 4


class Chain(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    steps: tuple
    has_edge_constants: bool = False

    def __repr__(self):
        edges = ", edge constants" if self.has_edge_constants else ""
        return f"{self.dtype}{list(self.shape)} -> {' -> '.join(map(repr, self.steps))}{edges}"


def faults(chains):
    """A line for each chain that the engine gets wrong, or leaves to XLA for no reason."""
    operands = [_operands(chain) for chain in chains]
    try:
        results, deferred = _on_engine(chains, operands)
    except (AssertionError, RuntimeError) as error:
        if len(chains) == 1:
            return [f"{chains[0]}: {error}"]
        half = len(chains) // 2
        return faults(chains[:half]) + faults(chains[half:]) or [f"only together: {error}"]
    judged = map(_fault, chains, operands, results, deferred)
    return [f"{chain}: {fault}" for chain, fault in zip(chains, judged, strict=True) if fault]


def _operands(chain):
    """The first value and each step's other operand. Inputs have an axis for `_KINDS`."""
    rng = np.random.default_rng(zlib.crc32(repr(chain).encode()))
    found = [_inputs(chain.shape, chain.dtype, 0)]
    for position, step in enumerate(chain.steps, 1):
        if step.other and step.other.is_constant:
            found.append(_constant(rng, *step.other[:2], chain.has_edge_constants))
        else:
            found.append(step.other and _inputs(*step.other[:2], position))
    return found


def _constant(rng, shape, dtype, is_edge):
    if dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    signs = rng.choice([1, 1, -1], shape)
    if is_edge:
        sizes = rng.choice(_EDGE_CONSTANTS[dtype], shape if rng.random() < 0.5 else ())
    else:
        sizes = rng.uniform(0.3, 3, shape) if dtype == FLOAT else rng.integers(1, 6, shape)
    return np.asarray(signs * sizes, dtype)


@functools.cache
def _inputs(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    if dtype == BOOL:
        shares = np.float32([0.5, 1, 0, 0.9, 0.1, 0.5, 0.5, 0.5])
        return np.stack([rng.random(shape) < share for share in shares])

    def draw(kind):
        sizes = rng.uniform(0.2, 4, shape) * (1 if dtype == FLOAT else 5)
        signs = rng.choice([1, -1], shape)
        if kind == "edges" or (dtype == INT and kind not in _KINDS[:4]):
            return signs * rng.choice(_EDGES[dtype], shape)
        if kind in ("nan", "inf", "-inf"):
            first = np.arange(sizes.size).reshape(shape) % 7 == 0
            return np.where(first, float(kind), signs * sizes)
        whole, far = signs * np.floor(sizes * 2), -rng.uniform(15, 87.3, shape)
        return {"signed": signs * sizes, "positive": sizes, "whole": whole, "negative": far}[kind]

    return np.stack([draw(kind) for kind in _KINDS]).astype(dtype)


def _is_input(chain):
    return [True, *(bool(step.other and not step.other.is_constant) for step in chain.steps)]


def _on_engine(chains, operands):
    """For each chain and kind of input, the engine's own result and whether it defers to XLA."""
    places = [
        (c, i) for c, chain in enumerate(chains) for i, on in enumerate(_is_input(chain)) if on
    ]

    def run(*inputs):
        given, results = dict(zip(places, inputs, strict=True)), []
        for c, chain in enumerate(chains):
            x = given[c, 0]
            for i, step in enumerate(chain.steps, 1):
                x = step.apply(x, given.get((c, i), operands[c][i]))
            results.append(x)
        return results

    with spy("__call__") as calls:
        fast = jg.optimize_for(run, "openvino", check=False)
        graph = fast.graph(*(operands[c][i][0] for c, i in places))
    assert len(graph.nodes) == len(graph.regions) == 1, str(graph.notes[:1])
    engine, (call,) = calls.call_args.args[0], graph.nodes
    place_of = dict(zip(graph.inputs, places, strict=True))
    blueprint, slots = engine.blueprint, engine._program.slots
    used = [place_of[call.region.inputs[slots[position]]] for position in blueprint.inputs]
    owners = _watched_chains(engine._translate().model, used) if blueprint.is_guarded else []
    results, deferred = [[] for _ in chains], np.zeros((len(chains), len(_KINDS)), bool)
    # A watch with no input behind it is on one of their constants.
    untamed = [c for c, chain in enumerate(chains) if not _has_tame_constants(chain, operands[c])]
    for kind in range(len(_KINDS)):
        inputs = [np.array(operands[c][i][kind]) for c, i in used]
        buffers = [np.empty(*result) for result in blueprint.results]
        watched = engine._infer(inputs, buffers) if buffers else []
        for owner, total in zip(owners, watched, strict=True):
            deferred[owner or untamed, kind] |= not np.isfinite(total)
        outputs = dict(zip(call.outputs, engine._as_outputs(np, buffers), strict=True))
        outputs |= {v: operands[c][i][kind] for v, (c, i) in zip(graph.inputs, places, strict=True)}
        for result, value in zip(results, graph.outputs, strict=True):
            result.append(outputs[value])
    return list(map(np.stack, results)), deferred


def _has_tame_constants(chain, operands):
    pairs = zip(operands, _is_input(chain), strict=True)
    constants = [x for x, is_input in pairs if not is_input and x is not None]
    return all(
        ((x != 0) & (abs(x) < 2**22) if x.dtype == INT else np.isfinite(x)).all() for x in constants
    )


def _watched_chains(model, places):
    """The chains behind each watch, so that a NaN in one does not excuse all the others."""
    behind = {
        parameter.get_instance_id(): {chain}
        for parameter, (chain, _) in zip(model.get_parameters(), places, strict=False)
    }
    for node in model.get_ordered_ops():
        sources = (behind[x.get_node().get_instance_id()] for x in node.input_values())
        behind.setdefault(node.get_instance_id(), set().union(*sources))
    guard = model.get_results()[-1].input_value(0).get_node()
    if guard.get_type_name() != "Concat":  # Every watch is on a constant.
        return [[]] * guard.shape[0]
    return [list(behind[x.get_node().get_instance_id()]) for x in guard.input_values()]


def _on_xla(step, x, other):
    """The step over the kinds of input and the nudged copies of each, and the size of its terms."""
    if not step.is_pointwise:
        return jax.device_get(_batched(step)(x, other))

    def flat(array):  # to one of a few lengths, which spares compiling for each shape
        return np.resize(np.broadcast_to(array, x.shape), 4 ** (x.size.bit_length() // 2 + 1))

    y = _jitted(step.apply)(flat(x), None if other is None else flat(other))
    return np.asarray(y)[: x.size].reshape(x.shape), None


_jitted = functools.cache(jax.jit)


@functools.lru_cache(2000)
def _batched(step):
    other_axis = 0 if step.other and not step.other.is_constant else None
    apply = jax.vmap(jax.vmap(step.apply, (0, other_axis)), (0, None))

    def with_sizes(x, other):
        y = apply(x, other)
        is_sum = step.error == "sums" and y.dtype == FLOAT
        return y, apply(abs(x), jax.tree.map(jnp.abs, other)) if is_sum else None

    return jax.jit(with_sizes)


def _fault(chain, operands, actual, deferred):
    """Rounding may move a result, but no further than nudging each step by its own error does."""
    rng = np.random.default_rng(0)
    x = np.broadcast_to(operands[0], (1 + _NUDGES, *operands[0].shape))
    is_tame, excused = np.ones(len(_KINDS), bool), np.zeros(len(_KINDS), bool)
    is_tame[_KINDS.index("edges") :] = False
    with np.errstate(all="ignore"):
        for step, other in zip(chain.steps, operands[1:], strict=True):
            given = [x[0], *([other] if step.other and not step.other.is_constant else [])]
            was_finite = _each_kind(np.isfinite(x).all(0))
            for array in given:
                was_finite &= _each_kind(np.isfinite(array))
                if array.dtype == INT and step.operation in ("div", "rem", "take"):
                    is_tame &= _each_kind(array != 0) & (step.operation != "take")
            if step.operation == "prod":  # Whether it leaves the range depends on the order.
                largest, _ = _on_xla(step, np.maximum(abs(x), 1), other)
                smallest, _ = _on_xla(step, np.where(x == 0, 1, np.minimum(abs(x), 1)), other)
                excused |= was_finite & ~_each_kind(np.isfinite(largest[0]) & (smallest[0] > 1e-36))
            if step.operation in ("sin", "cos", "tan"):  # An angle with few digits says nothing.
                excused |= ~_each_kind(~(abs(x - x[0]).max(0) > 0.5))
            y, sizes = _on_xla(step, x, other)
            if sizes is not None:
                excused |= was_finite & ~_each_kind(np.isfinite(sizes[0]))
            if sizes is not None and step is not chain.steps[0]:  # Nudges can cancel in a sum.
                moved = np.nan_to_num(abs(x - x[0]).max(0, keepdims=True), nan=0, posinf=0)
                inherited = _on_xla(step, np.broadcast_to(moved, x.shape), other)[1]
                sizes = sizes + inherited / ERRORS["sums"][0]
            operand = x
            x, error = _nudged(rng, y, sizes, step)
            is_finite = _each_kind(np.isfinite(x).all(0))
            is_tame &= was_finite & is_finite & _each_kind(abs(y[0].astype(float)) < 2**22)
            if step is not chain.steps[-1] and step.operation in _UNWATCHED:
                excused |= was_finite & ~is_finite
            if step.error == "sums" and step is chain.steps[0] and len(chain.steps) > 2:
                # Four nudges cannot follow a sum that has cancelled through two more steps.
                excused |= ~_each_kind(np.broadcast_to(error, y.shape[1:]) < 0.1)
        if y.dtype == FLOAT:
            spread = np.nan_to_num(abs(y - y[0]), nan=0, posinf=np.inf).max(0)
            # The least change in an operand can tip the rounding of an exact step.
            is_exact = all(step.error == "exact" for step in chain.steps)
            last_digit = 0 if is_exact else np.nan_to_num(abs(np.spacing(y[0])))
            close = abs(actual - y[0]) <= 2 * (spread + error) + last_digit + _TINY
            if step.operation == "pow" and step.name.endswith("x)"):
                # A negative number has a power only where the exponent is whole.
                close |= (other < 0) & (operand != operand[0]).any(0)
            is_nan = np.isnan(y)
            unsure = (np.isfinite(y) != np.isfinite(y[0])).any(0) | (is_nan != is_nan[0]).any(0)
            right = (
                close
                | unsure
                | (spread > abs(y[0]) / 2)
                | (actual == y).any(0)
                | (np.isnan(actual) & is_nan[0])
            )
        else:
            right = (y.min(0) <= actual) & (actual <= y.max(0))
            if step.operation in ("argmax", "argmin"):
                right |= _is_near_tie(operand, 1 + int(step.name[-2]), actual, y[0])
    if (needless := deferred & is_tame & ~excused).any() and not chain.has_edge_constants:
        return f"it defers {_KINDS[needless.argmax()]} inputs to XLA"
    right[deferred | excused] = True
    if right.all():
        return None
    kind, *index = place = tuple(np.argwhere(~right)[0].tolist())
    return f"on {_KINDS[kind]} inputs, at {index} it gives {actual[place]}, not {y[0][place]}"


# The manual says that overflow in these is not watched.
_UNWATCHED = ("add", "sub", "mul", "square", "cube", "sum", "cumsum", "dot", "conv", "sum_pool")


def _is_near_tie(x, axis, actual, expected):
    """Whether rounding could have swapped the numbers at these two places."""

    def at(array, places):
        places = np.expand_dims(places.clip(0, array.shape[axis] - 1), axis)
        return np.take_along_axis(array.astype(float), places, axis).squeeze(axis)

    errors = abs(x.astype(float) - x[0]).max(0)
    return abs(at(x[0], actual) - at(x[0], expected)) < at(errors, actual) + at(errors, expected)


def _each_kind(holds):
    return holds.reshape(len(_KINDS), -1).all(1)


def _nudged(rng, y, sizes, step):
    """The copies of `y`, moved up, down and at random by the step's error, and that error."""
    if y.dtype != FLOAT:
        return y, 0
    share, floor = ERRORS[step.error]
    sizes = np.nan_to_num(abs(y) if sizes is None else sizes, nan=0, posinf=0)
    # XLA alone flushes tiny numbers to zero.
    errors = share * sizes + floor + (np.float32(_TINY) * (abs(y) <= _TINY) if share else 0)
    signs = np.ones(y.shape, np.float32)
    signs[0], signs[2], signs[3] = 0, -1, rng.uniform(-1, 1, y.shape[1:])
    signs[4] = -signs[3]
    moved = (y + signs * errors).astype(np.float32)
    # One side may reach a limit, such as tanh's one, while the other only comes near it.
    moved[4] = np.where(abs(np.rint(y[4]) - y[4]) <= errors[4], np.rint(y[4]), moved[4])
    # The sign of a zero may differ.
    moved[1:] = np.where(moved[1:] == 0, 0 * signs[1:], moved[1:])
    moved[0] = y[0]
    return moved, errors[0]
