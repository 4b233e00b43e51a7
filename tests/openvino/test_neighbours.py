"""Operations side by side, since the engine goes wrong where it fuses them.

`-m thorough` runs every pair and many triples.
"""

import functools
import itertools
import math
import random
import statistics
import zlib

import pytest

from jaxgraph._analysis.folding import UNCHANGING
from jaxgraph.partition.backends._openvino.engine import Engine
from jaxgraph.partition.backends._openvino.outline import SizePattern
from jaxgraph.partition.backends._openvino.rules import RULES

from .chains import Chain, faults
from .steps import BOOL, FLOAT, INT, primitives, steps

# By rank, with equal and with unequal sizes.
SHAPES = {
    1: [(5,)],
    2: [(4, 4), (3, 5)],
    3: [(3, 3, 3), (2, 3, 5)],
    4: [(3, 3, 3, 3), (2, 3, 4, 5)],
}
# Around the widths of vector registers, and axes that broadcasting can mistake for absent.
SIZES = (1, 1, 2, 3, 3, 4, 8, 16, 17)
ARITHMETIC = {"add", "sub", "mul", "div", "max", "min"}
LOGIC = {"eq", "ne", "lt", "le", "gt", "ge", "where"}
# The kernels that take arithmetic in.
KERNELS = {"sum", "prod", "amax", "amin", "dot", "conv", "max_pool", "sum_pool"}
CHAINS_PER_ENGINE = 40
PARTS = 12


@functools.cache
def by_operation(shape, dtype):
    forms = {}
    for step in steps(shape, dtype):
        forms.setdefault(step.operation, []).append(step)
    return forms


def pairs(rank, dtype):
    """Every pair of operations, each in its forms: on either side, along each axis, in each layout.

    Beside a kernel, each form of arithmetic meets each form of the kernel, on each shape.
    Elsewhere each form appears once, and the shapes take turns. Logic and integers have many forms
    that the engine builds alike, so a pair with those gets every third.
    """
    shapes = SHAPES[rank]
    for turn, shape in enumerate(shapes):
        for name, firsts in by_operation(shape, dtype).items():
            for i, first in enumerate(firsts):
                between = steps(shape, dtype)[first]
                for other, seconds in by_operation(*between).items():
                    both, are_floats = {name, other}, dtype == between[1] == FLOAT
                    meet_fully = are_floats and both & ARITHMETIC and both & KERNELS
                    fewer, more = sorted(map(len, (firsts, seconds)))
                    stride = 1 if are_floats and not both & LOGIC else min(3, more)
                    start = zlib.crc32(f"{name} {other}".encode())
                    for j, second in enumerate(seconds):
                        place, skipped = divmod(start + (i if len(firsts) > fewer else j), stride)
                        is_due = (start + i - j) % fewer == 0 and place % len(shapes) == turn
                        if meet_fully or (is_due and not skipped):
                            yield Chain(shape, dtype, (first, second))


def with_edge_constants(chains, share):
    """The chains, and this share of those with a constant once more."""
    rng = random.Random(0)
    for chain in chains:
        yield chain
        if any(s.other and s.other.is_constant for s in chain.steps) and rng.random() < share:
            yield chain._replace(has_edge_constants=True)


@functools.lru_cache(1)
def all_pairs(rank, dtype):
    return list(with_edge_constants(pairs(rank, dtype), 0.1))


def sampled(seed, count, length):
    """Chains on one random shape. Half of their steps are arithmetic or kernels."""
    rng = random.Random(seed)
    shapes = (tuple(rng.choice(SIZES) for _ in range(1 + seed % 4)) for _ in itertools.count())
    shape = next(shape for shape in shapes if math.prod(shape) < 1000)
    for _ in range(count):
        start = state = shape, rng.choice([FLOAT] * 6 + [INT, INT, BOOL])
        chosen = []
        for _ in range(length):
            forms = by_operation(*state)
            likely = sorted((ARITHMETIC | KERNELS) & forms.keys()) if rng.random() < 0.5 else ()
            chosen.append(rng.choice(forms[rng.choice(likely or list(forms))]))
            state = steps(*state)[chosen[-1]]
        yield Chain(*start, tuple(chosen), has_edge_constants=rng.random() < 0.25)


def assert_right(chains):
    chains = list(chains)
    starts = range(0, len(chains), CHAINS_PER_ENGINE)
    found = [line for start in starts for line in faults(chains[start : start + CHAINS_PER_ENGINE])]
    assert chains
    assert not found, f"{len(found)} of {len(chains)} chains:\n" + "\n".join(found[:50])


def test_the_steps_cover_every_rule():
    covered = {op for dtype in (FLOAT, INT) for op in primitives((2, 1, 4), dtype)}
    # These are built as another is, or folded away.
    assert RULES.keys() - covered - UNCHANGING <= {"add_any", "iota", "reduce_and", "reduce_or"}
    assert {"reduce_and", "reduce_or"} <= primitives((2,), BOOL)


@pytest.mark.parametrize("rank", SHAPES)
def test_a_slice_of_the_pairs(rank):
    """A few kernels beside a few forms of arithmetic, and a few of the rest, to share compiles."""
    rng, shape = random.Random(rank), SHAPES[rank][-1]

    def some(state, operations, count):
        forms = by_operation(*state)
        names = sorted(forms.keys() & (operations or forms.keys()))
        return [rng.choice(forms[name]) for name in rng.sample(names, min(count, len(names)))]

    chains = []
    for before, after in ((KERNELS, ARITHMETIC), (ARITHMETIC, KERNELS), (None, None)):
        for first in some((shape, FLOAT), before, 3):
            seconds = some(steps(shape, FLOAT)[first], after, 4)
            chains += [Chain(shape, FLOAT, (first, second)) for second in seconds]
    assert_right(with_edge_constants(chains, 0.5))


@pytest.fixture
def with_a_free_size(monkeypatch):
    """Each engine is compiled as if it also served another value of its commonest size."""
    compile_for, shared = Engine._compile, []

    def compile_shared(engine, model, own):
        (size,) = statistics.multimode(n for n in own.sizes if n > 1)[:1] or [0]
        other = SizePattern(tuple(n + (n == size) for n in own.sizes), ("",) * len(own.values))
        try:
            shared.append(compile_for(engine, model, own.merged(other)))
        except RuntimeError:  # That size is also one of a weight, say.
            return compile_for(engine, model, own)
        return shared[-1]

    monkeypatch.setattr(Engine, "_compile", compile_shared)
    yield
    assert shared


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(2, 10))]
)
def test_triples_in_a_model_for_many_sizes(seed, with_a_free_size):
    chains = list(sampled(seed, 12 if seed == 1 else 48, 3))
    for start in range(0, len(chains), 4):
        assert_right(chains[start : start + 4])


def test_a_few_triples():
    assert_right(sampled(2, 12, 3))


@pytest.mark.thorough
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", [FLOAT, INT, BOOL], ids=str)
@pytest.mark.parametrize("rank", SHAPES)
def test_every_pair(rank, dtype, part):
    chains = all_pairs(rank, dtype)
    assert_right(chains[len(chains) * part // PARTS : len(chains) * (part + 1) // PARTS])


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(24))
def test_triples(seed):
    assert_right(sampled(seed, 200, 3))
