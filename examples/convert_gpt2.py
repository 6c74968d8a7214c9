"""Converts distilgpt2 to PHM and quaternion layers, and measures its size, speed and loss.

Run: pip install "tokenizers>=1" -e ".[hub]" && python examples/convert_gpt2.py
"""

import argparse
import functools
import statistics
import time
from pydoc_data.topics import topics

import gpt2
import numpy as np
import optax
from flax import nnx
from tune_gpt2 import BATCH, CONTEXT, batches, mean_loss, tune

import hyperjax as hj

COPIES = {
    "real": None,
    "phm2": {"n": 2},
    "phm4": {"n": 4},
    "quaternion": {"algebra": "quaternion"},
}
# A copy starts far from a minimum, and the pretrained model at one.
REAL_LEARNING_RATE, COPY_LEARNING_RATE = 1e-4, 1e-3
BLOCKS = nnx.All(nnx.Param, nnx.PathContains("h"))
ROUNDS = 9


def python_manual():
    """The topics of Python's ``help``. They overlap, so each paragraph is taken only once."""
    paragraphs = (part for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    return "\n".join(dict.fromkeys(" ".join(part.split()) for part in paragraphs))


def through_blocks(model, x):
    return functools.reduce(lambda x, block: block(x), model.h, x)


def milliseconds(calls):
    """The median time of each. They take turns, so that a busy moment slows them all."""
    times = {name: [] for name in calls}
    for _ in range(1 + ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            call().block_until_ready()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def print_speeds(models, tokens):
    calls = {}
    for name, model in models.items():
        x = model.wte(tokens)
        calls[name, "whole"] = functools.partial(hj.prepare(model, tokens), tokens)
        calls[name, "blocks"] = functools.partial(hj.prepare(model, x, method=through_blocks), x)
    times = milliseconds(calls)
    for name in models:
        whole, blocks = times[name, "whole"], times[name, "blocks"]
        print(f"{name}: {BATCH}×{CONTEXT} tokens in {whole:.0f} ms, the blocks in {blocks:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--copies", nargs="+", choices=COPIES, default=list(COPIES))
    parser.add_argument("--only", choices=["speed", "loss"], help="by default both")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be positive.")

    pretrained, tokenizer = gpt2.load(arguments.model)
    tokens = np.array(tokenizer.encode(python_manual()).ids)
    training, held_out = batches(tokens, arguments.steps, arguments.seed)
    models = {}
    for name in dict.fromkeys(arguments.copies):
        models[name], note = nnx.clone(pretrained), ""
        if COPIES[name]:
            small = hj.convert(pretrained, **COPIES[name])
            models[name] = small.model
            note = f", kernel error {small.error:.2f}, skipped {', '.join(small.skipped)}"
        sizes = [optax.tree.size(part) for part in (models[name], models[name].h)]
        print(f"{name}: {sizes[0]:,} parameters, {sizes[1]:,} in the blocks{note}")

    if arguments.only != "loss":
        print_speeds(models, training[0, :, :-1])
    if arguments.only != "speed":
        for name, model in models.items():
            before = mean_loss(model, held_out)
            tune(
                model, BLOCKS, training, COPY_LEARNING_RATE if COPIES[name] else REAL_LEARNING_RATE
            )
            print(
                f"{name}: held-out loss {before:.3f}, fine-tuned {mean_loss(model, held_out):.3f}"
            )


if __name__ == "__main__":
    main()
