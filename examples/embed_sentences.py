"""Pair each sentence with its nearest neighbour, using a pretrained MiniLM on OpenVINO."""

import argparse
import functools

import jax
import numpy as np

import jaxgraph as jg
from examples.pretrained import minilm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=minilm.SENTENCES)
    sentences = parser.parse_args().sentences
    if len(sentences) < 2:
        parser.error("give at least two sentences, each in quotes")

    print("Loading and compiling MiniLM (a 90 MB download the first time) ...", flush=True)
    model = functools.partial(minilm.minilm, minilm.load_params())
    fast = jax.jit(jg.optimize_for(model, "openvino"))

    tokens = minilm.tokenize(sentences)
    embeddings = np.asarray(fast(*tokens))
    similarity = embeddings @ embeddings.T
    np.fill_diagonal(similarity, -1)
    for sentence, row in zip(sentences, similarity, strict=True):
        print(f"{row.max():5.2f}  {sentence}  ->  {sentences[row.argmax()]}")
    print(f"Relative error beside jax.jit: {jg.verify(jax.jit(model), fast, *tokens):.1e}")


if __name__ == "__main__":
    main()
