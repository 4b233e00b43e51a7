"""Classify a photo with a pretrained ResNet-50 that runs on OpenVINO."""

import argparse
import functools

import jax
import numpy as np
import skimage.data
from PIL import Image

import jaxgraph as jg
from examples.pretrained import resnet, samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="by default, the cat that ships with scikit-image")
    parser.add_argument("--precision", choices=["f32", "bf16", "int8"], default="f32")
    arguments = parser.parse_args()
    try:
        photo = (
            Image.open(arguments.photo) if arguments.photo else Image.fromarray(skimage.data.cat())
        )
    except OSError as error:
        parser.error(f"{error}. Give the path of a JPEG or PNG file.")
    images = samples.as_input(photo)

    print("Loading and compiling ResNet-50 (a 100 MB download the first time) ...", flush=True)
    model = functools.partial(resnet.resnet50, resnet.load_params())
    data = samples.photos(samples.CALIBRATION_PHOTOS) if arguments.precision == "int8" else None
    optimized = jg.optimize_for(model, "openvino", precision=arguments.precision, calibration=data)
    for note in optimized.graph(images).notes:
        print(note)
    fast = jax.jit(optimized)

    probabilities, labels = np.asarray(jax.nn.softmax(fast(images)[0])), resnet.load_labels()
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[index]}")
    expected = jax.jit(model)(images)
    error = abs(fast(images) - expected).max() / abs(expected).max()
    print(f"Relative error beside jax.jit: {error:.1e}")


if __name__ == "__main__":
    main()
