"""Pair each sentence with its nearest neighbour, using a pretrained MiniLM on OpenVINO."""

import argparse
import functools

import jax
import numpy as np

import jaxgraph as jg
from examples.pretrained import minilm, samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=minilm.SENTENCES)
    parser.add_argument("--precision", choices=["f32", "bf16", "int8"], default="f32")
    arguments = parser.parse_args()
    sentences = arguments.sentences
    if len(sentences) < 2:
        parser.error("give at least two sentences, each in quotes")

    print("Loading and compiling MiniLM (a 90 MB download the first time) ...", flush=True)
    model = functools.partial(minilm.minilm, minilm.load_params())
    data = [minilm.tokenize(samples.CALIBRATION_TEXTS)] if arguments.precision == "int8" else None
    fast = jg.optimize_for(model, "openvino", precision=arguments.precision, calibration=data)

    tokens = minilm.tokenize(sentences)
    for note in fast.graph(*tokens).notes:
        print(note)
    embeddings = np.asarray(jax.jit(fast)(*tokens))
    similarity = embeddings @ embeddings.T
    np.fill_diagonal(similarity, -1)
    for sentence, row in zip(sentences, similarity, strict=True):
        print(f"{row.max():5.2f}  {sentence}  ->  {sentences[row.argmax()]}")
    expected = np.asarray(jax.jit(model)(*tokens))
    error = abs(embeddings - expected).max() / abs(expected).max()
    cosine = (embeddings * expected).sum(1).min()
    print(f"Relative error beside jax.jit: {error:.1e}; lowest cosine: {cosine:.4f}")


if __name__ == "__main__":
    main()
