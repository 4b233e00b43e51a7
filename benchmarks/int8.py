"""Pretrained models in int8 at batch 1, beside jax.jit and beside OpenVINO's own int8."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxgraph as jg
from examples.pretrained import minilm, resnet, samples
from jaxgraph._timing import median_seconds
from jaxgraph.partition.backends._openvino.library import import_nncf, op, ov

from .chart import record


def resnet_case() -> tuple[Any, ...]:
    data = map(samples.photos, (samples.CALIBRATION_PHOTOS, samples.OTHER_PHOTOS))
    return resnet.resnet50, resnet.load_params(), *data


def minilm_case() -> tuple[Any, ...]:
    texts = samples.CALIBRATION_TEXTS, minilm.SENTENCES
    data = ([minilm.tokenize([text]) for text in some] for some in texts)
    return minilm.minilm, minilm.load_params(), *data


CASES = {"resnet50": resnet_case, "minilm": minilm_case}


def native_resnet(params: Any) -> Any:
    """As an exporter would hand it to OpenVINO: channels first, with the batch norms folded."""

    def conv(p: Any, x: Any, stride: int = 1) -> Any:
        scale = p["scale"] / np.sqrt(p["var"] + 1e-5)
        kernel = np.ascontiguousarray((p["w"] * scale).transpose(3, 2, 0, 1))
        pads = [kernel.shape[2] // 2] * 2
        y = op.convolution(x, kernel, [stride] * 2, pads, pads, [1, 1])
        return op.add(y, (p["bias"] - p["mean"] * scale)[None, :, None, None])

    params = jax.device_get(params)
    images = op.parameter([1, 3, 224, 224], np.float32)
    x = op.relu(conv(params["stem"], images, 2))
    x = op.max_pool(x, [2, 2], [1, 1], [1, 1], [1, 1], [3, 3]).output(0)
    for stage, blocks in enumerate(params["stages"]):
        for position, block in enumerate(blocks):
            stride = 2 if stage > 0 and position == 0 else 1
            narrow, mix, widen = block["convs"]
            y = conv(widen, op.relu(conv(mix, op.relu(conv(narrow, x)), stride)))
            x = op.relu(op.add(conv(block["shortcut"], x, stride) if "shortcut" in block else x, y))
    scores = op.matmul(op.reduce_mean(x, [2, 3]), np.array(params["head"]["w"]), False, False)
    return ov.Model([op.add(scores, np.array(params["head"]["b"])[None])], [images])


def openvinos_own(params: Any, data: Sequence[Any]) -> Callable[..., Any]:
    """With NNCF's and OpenVINO's defaults."""
    nncf = import_nncf()
    dataset = nncf.Dataset([images.transpose(0, 3, 1, 2).copy() for (images,) in data])
    model = nncf.quantize(native_resnet(params), dataset, subset_size=len(data))
    request = ov.Core().compile_model(model, "CPU").create_infer_request()
    return lambda images: request.infer([np.asarray(images).transpose(0, 3, 1, 2)])[0]


def measure(name: str) -> None:
    model, params, data, others = CASES[name]()
    frozen = functools.partial(model, params)
    rounded = jg.optimize_for(frozen, "openvino", precision="int8", calibration=data)
    functions = {
        "jax.jit": functools.partial(jax.jit(model), params),
        "jax.jit, frozen": jax.jit(frozen),
        "openvino f32": jax.jit(jg.optimize_for(frozen, "openvino")),
        "openvino int8": jax.jit(rounded),
    }
    if name == "resnet50":
        functions["OpenVINO's own int8"] = openvinos_own(params, data)
    first = jax.device_put(others[0])
    contenders = {label: functools.partial(f, *first) for label, f in functions.items()}
    seconds = median_seconds(contenders, rounds=15)
    baseline = min(seconds["jax.jit"], seconds["jax.jit, frozen"])
    record(f"openvino int8: {name}", baseline / seconds["openvino int8"])
    print(name, *rounded.graph(*first).notes, sep="\n  ")
    expected = [np.ravel(functions["jax.jit"](*args)) for args in others]
    for label, function in functions.items():
        pairs = zip(expected, (np.ravel(function(*args)) for args in others), strict=True)
        cosine = min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)
        speed = f"{seconds[label] * 1e3:8.1f} ms {baseline / seconds[label]:6.2f}x"
        print(f"  {label:22}{speed}  lowest cosine on other inputs {cosine:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}; speed is relative to the faster form of jax.jit")
    for name in arguments.models:
        measure(name)


if __name__ == "__main__":
    main()
