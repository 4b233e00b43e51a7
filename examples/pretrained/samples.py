"""Typical inputs for the models: some to calibrate int8 on, and others to judge it by."""

from typing import Any

import numpy as np
import skimage.data
from numpy.typing import NDArray
from PIL import Image, ImageOps

from .gpt2 import tokenize
from .resnet import normalise

# All of these photos ship with scikit-image.
CALIBRATION_PHOTOS = ("astronaut", "coffee", "immunohistochemistry", "brick", "grass", "coins")
OTHER_PHOTOS = ("cat", "rocket", "camera", "hubble_deep_field")
CALIBRATION_TEXTS = (
    "The ferry left the harbour at dawn, and by noon the islands were out of sight.",
    "Preheat the oven to 220 degrees, then roast the carrots with oil and thyme for 25 minutes.",
    '"Why would anyone lock an empty room?" she asked. Nobody at the table had an answer.',
    "In 1969, two astronauts walked on the Moon while a third waited for them in orbit.",
    "A hash table finds a key in constant time on average, but needs more memory than a list.",
    "The central bank raised its rates by half a point on Tuesday, citing the price of energy.",
    "My phone won't charge since the last update. Has anyone else seen this? Thanks!",
    "Bees carry pollen from flower to flower. Without them, many orchards would bear no fruit.",
)


def as_input(photo: Image.Image) -> NDArray[np.float32]:
    """A batch of one for ResNet-50: the middle square of the photo."""
    square = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (224, 224))
    return normalise(np.asarray(square)[None])


def photos(names: tuple[str, ...]) -> list[tuple[Any, ...]]:
    """The arguments of one call for each."""
    return [(as_input(Image.fromarray(getattr(skimage.data, name)())),) for name in names]


def prompts(repo: str, length: int = 16) -> list[tuple[Any, ...]]:
    """For GPT-2, the first tokens of each calibration text."""
    return [(np.array([tokenize(text, repo)[:length]], np.int32),) for text in CALIBRATION_TEXTS]
