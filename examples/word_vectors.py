"""Train subword word vectors on a UTF-8 text file, and list some nearest neighbours.

    python -m examples.word_vectors [FILE] [--words WORD ...]

A word is the mean of its character n-grams, hashed into two million buckets, so even a misspelt
word has a vector. Each step touches a few thousand buckets, and costs only those.
"""

import argparse
import sys
import unicodedata
import zlib
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

from jaxgraph import sparse

WIDTH, GRAMS, WINDOW, NEGATIVES, BATCH = 32, 16, 5, 5, 512


def read_text(path):
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")


def split_words(text):
    """Runs of letters, with their accents and vowel marks, in one case."""
    text = unicodedata.normalize("NFKC", text).casefold()
    gaps = {ord(char): " " for char in set(text) if unicodedata.category(char)[0] not in "LM"}
    return text.translate(gaps).split()


def subwords(words, buckets):
    """For each word, the buckets of itself and of some n-grams. Bucket 0 is padding."""
    ids = np.zeros((len(words), GRAMS), np.int32)
    for row, word in zip(ids, words, strict=True):
        marked = f"<{word}>"
        grams = [marked[i : i + n] for n in (4, 5, 3) for i in range(len(marked) - n + 1)]
        grams = list(dict.fromkeys([marked, *grams]))[:GRAMS]
        row[: len(grams)] = [1 + zlib.crc32(gram.encode()) % (buckets - 1) for gram in grams]
    return ids


def embed(table, grams):
    is_real = (grams != 0)[..., None]
    return (table[grams] * is_real).sum(-2) / is_real.sum(-2)


def loss_fn(params, grams, candidates):
    """Skip-gram: tell a word's true neighbour, the first candidate, from random words."""
    scores = jnp.einsum("bd,bcd->bc", embed(params["grams"], grams), params["context"][candidates])
    is_true = jnp.arange(candidates.shape[1]) == 0
    return optax.sigmoid_binary_cross_entropy(scores, is_true).sum(1).mean()


def batches(tokens, grams):
    rng, counts = np.random.default_rng(0), np.bincount(tokens)
    noise = np.cumsum(counts**0.75)
    # Frequent words say little, so most of their occurrences are skipped.
    chance = np.sqrt(max(1e-3 * len(tokens), 5) / counts)[tokens]
    while True:
        kept = tokens[rng.random(len(tokens)) < chance]
        for _ in range(len(kept) // BATCH + 1):
            places = rng.integers(len(kept), size=BATCH)
            shifts = rng.integers(1, WINDOW + 1, BATCH) * rng.choice([-1, 1], BATCH)
            others = np.searchsorted(noise, noise[-1] * rng.random((BATCH, NEGATIVES)))
            neighbours = kept[(places + shifts) % len(kept)]
            yield grams[kept[places]], np.column_stack([neighbours, others])


def train(tokens, grams, buckets, steps):
    params = {
        "grams": jax.random.uniform(jax.random.key(0), (buckets, WIDTH), minval=-0.1, maxval=0.1),
        "context": jnp.zeros((len(grams), WIDTH)),
    }
    stream = batches(tokens, grams)
    trainer = sparse.Trainer(loss_fn, optax.adam(optax.cosine_decay_schedule(0.02, steps)))
    state = trainer.init(params, *next(stream))
    del params
    print(trainer.report(state))
    with tqdm(range(steps), unit="step") as progress:
        for step in progress:
            state, loss = trainer.step(state, *next(stream))
            if step % 50 == 0:
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return trainer.params(state)["grams"]


def show_neighbours(table, vocabulary, grams, queries):
    vectors = embed(table, np.concatenate([grams, subwords(queries, len(table))]))
    vectors -= vectors[: len(grams)].mean(0)
    vectors /= jnp.linalg.norm(vectors, axis=1, keepdims=True)
    closeness = np.asarray(vectors[len(grams) :] @ vectors[: len(grams)].T)
    for query, row in zip(queries, closeness, strict=True):
        nearest = [vocabulary[i] for i in np.argsort(-row)[:7] if vocabulary[i] != query]
        print(f"{query}: {', '.join(nearest[:6])}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="default: Python's own documentation")
    parser.add_argument("--words", nargs="+", default=[], help="default: some frequent words")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--buckets", type=int, default=2_000_000)
    parser.add_argument("--min-count", type=int, default=3, help="leave out rarer words")
    options = parser.parse_args(arguments)
    if options.steps < 1 or options.buckets < 2:
        parser.error("--steps must be at least 1, and --buckets at least 2")
    queries = split_words(" ".join(options.words))
    if options.words and not queries:
        parser.error("--words holds no letters")

    words = split_words(read_text(options.file))
    vocabulary = [word for word, n in Counter(words).most_common() if n >= options.min_count]
    if len(vocabulary) < 2:
        sys.exit(
            f"Of the {len(words)} words in the text, fewer than two occur {options.min_count} "
            "times. Use a longer text, or a lower --min-count."
        )
    numbers = {word: number for number, word in enumerate(vocabulary)}
    tokens = np.array([numbers[word] for word in words if word in numbers])
    print(f"{len(tokens):,} words, {len(vocabulary):,} distinct, {options.buckets:,} buckets")
    grams = subwords(vocabulary, options.buckets)
    table = train(tokens, grams, options.buckets, options.steps)
    queries = queries or [word for word in vocabulary if len(word) > 5][:40:5] or vocabulary[:8]
    show_neighbours(table, vocabulary, grams, queries)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack the text's letters.
    main()
