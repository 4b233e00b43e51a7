"""Compile for NVIDIA cards that are not there, with XLA's real GPU compiler and real cuDNN.

The result tells whether a program compiles, its memory, its kernels and its collectives. It cannot
run, so it tells nothing of values or of speed. `.ci/gpu` installs the compiler.
"""

import collections
import functools
import importlib.metadata
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

H100 = "NVIDIA H100 80GB HBM3"
A100 = "NVIDIA A100-SXM4-80GB"
V100 = "Tesla V100-SXM2-16GB"


def has_compiler() -> bool:
    return any(importlib.metadata.distributions(name="jax-cuda13-plugin"))


@functools.cache
def _description(card: str) -> str:
    """The plugin carries a description of each card that it knows."""
    folder = Path(importlib.util.find_spec("jax_plugins.xla_cuda13").origin).parent
    descriptions = re.findall(rb"gpu_device_info \{[^\0]*", next(folder.glob("*.so")).read_bytes())
    return next(text.decode() for text in descriptions if f'"{card}"'.encode() in text)


@functools.cache
def mesh(count: int = 1, card: str = H100) -> Mesh:
    """`count` cards along the axis "data"."""
    jax.devices()  # registers the plugin
    topology = topologies.get_topology_desc(
        card, "cuda", target_config=_description(card), topology=f"1x1x{count}"
    )
    return Mesh(np.array(topology.devices), ("data",))


def on(cards: Mesh, tree: Any, *axes: Any) -> Any:
    """The shapes of `tree` on a mesh: replicated, or split along `axes`."""
    sharding = NamedSharding(cards, PartitionSpec(*axes))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def compiled(fn: Callable[..., Any], *args: Any, **jit_options: Any) -> Any:
    """`fn` compiled for the cards that `on` put the arguments on."""
    options = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS"}
    return jax.jit(fn, **jit_options).lower(*args).compile(options)


def kernels(program: Any) -> tuple[int, int]:
    """How many forward and backward attention kernels a compiled or lowered program holds."""
    names = collections.Counter(re.findall(r"__cudnn\$fmha\w+", program.as_text()))
    backward = sum(count for name, count in names.items() if name.endswith("Backward"))
    return names.total() - backward, backward


def all_gathers(program: Any) -> int:
    return len(re.findall(r" all-gather(-start)?\(", program.as_text()))


def temporary_bytes(program: Any) -> int:
    return program.memory_analysis().temp_size_in_bytes
