"""The GPT-2 examples, on a tiny checkpoint in Hugging Face's layout."""

import json
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import softmax
from tokenizers import Tokenizer, models, pre_tokenizers

from hyperjax.testing import assert_close

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS, WIDTH, HEADS = ["one", "two", "three", "four", "five"], 8, 2
SHAPES = {
    "wte": (len(WORDS), WIDTH),
    "wpe": (64, WIDTH),
    "h.0.ln_1": (WIDTH,),
    "h.0.attn.c_attn": (WIDTH, 3 * WIDTH),
    "h.0.attn.c_proj": (WIDTH, WIDTH),
    "h.0.ln_2": (WIDTH,),
    "h.0.mlp.c_fc": (WIDTH, 4 * WIDTH),
    "h.0.mlp.c_proj": (4 * WIDTH, WIDTH),
    "ln_f": (WIDTH,),
}


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """Also writes the checkpoint to ``tmp_path``."""
    monkeypatch.syspath_prepend(EXAMPLES)
    rng, arrays = np.random.default_rng(0), {}
    for name, shape in SHAPES.items():
        arrays[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        if name not in ("wte", "wpe"):
            arrays[f"{name}.bias"] = rng.normal(0, 0.3, shape[-1]).astype(np.float32)
    save_file({f"transformer.{k}": v for k, v in arrays.items()}, tmp_path / "model.safetensors")
    config = {"vocab_size": len(WORDS), "n_embd": WIDTH, "n_head": HEADS, "n_layer": 1}
    config |= {"n_positions": 64, "layer_norm_epsilon": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "one"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return arrays


def logits_by_definition(weights, tokens):
    def dense(name, x):
        return x @ weights[f"h.0.{name}.weight"] + weights[f"h.0.{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, heads = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)], []
    qkv = np.split(dense("attn.c_attn", norm("h.0.ln_1", x)), 3 * HEADS, -1)
    for query, key, value in (qkv[head::HEADS] for head in range(HEADS)):
        scores = np.where(np.tri(len(x)), query @ key.T / (WIDTH / HEADS) ** 0.5, -np.inf)
        heads.append(softmax(scores, -1) @ value)
    x = x + dense("attn.c_proj", np.hstack(heads))
    h = dense("mlp.c_fc", norm("h.0.ln_2", x))
    x = x + dense("mlp.c_proj", h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))) / 2)
    return norm("ln_f", x) @ weights["wte.weight"].T


def test_the_model_is_gpt2(weights, tmp_path):
    model, _ = runpy.run_path(str(EXAMPLES / "gpt2.py"))["load"](str(tmp_path))
    tokens = np.array([3, 1, 4, 1, 0, 2])
    found = jax.jit(lambda model: model(tokens[None]))(model)
    assert_close(found[0], logits_by_definition(weights, tokens))


@pytest.fixture
def tune(weights, tmp_path, monkeypatch):
    def run(text):
        (tmp_path / "text.txt").write_bytes(text)
        flags = [f"--model={tmp_path}", "--methods=kronecker", "--learning-rate=0.03"]
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "text.txt"), *flags])
        runpy.run_path(str(EXAMPLES / "tune_gpt2.py"), run_name="__main__")

    return run


def test_tuning_lowers_the_held_out_loss_and_merging_keeps_it(tune, capsys):
    tune(" ".join(120 * WORDS).encode())
    found = re.findall(r"(\w+): ([\d,]+) parameters.* loss ([\d.]+)", capsys.readouterr().out)
    sizes, losses = ({row[0]: row[i] for row in found} for i in (1, 2))
    assert float(losses["kronecker"]) < 0.9 * float(losses["pretrained"])
    assert float(losses["merged"]) == pytest.approx(float(losses["kronecker"]), abs=2e-4)
    assert sizes["merged"] == sizes["pretrained"]


def test_the_converted_model_is_counted_timed_and_tuned(weights, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", f"--model={tmp_path}", "--copies", "real", "quaternion"])
    runpy.run_path(str(EXAMPLES / "convert_gpt2.py"), run_name="__main__")
    out, total = capsys.readouterr().out, sum(array.size for array in weights.values())
    assert f"real: {total:,} parameters" in out and "skipped wpe, wte" in out
    assert f"quaternion: {total - 9 * WIDTH**2:,} parameters" in out  # Of 12 squares, 3 are left.
    assert len(re.findall(r"tokens in \d+ ms", out)) == 2
    losses = re.findall(r"loss ([\d.]+), fine-tuned ([\d.]+)", out)
    assert [float(after) < float(before) for before, after in losses] == [True, True]


def test_a_text_that_cannot_serve_is_named(tune, capsys):
    with pytest.raises(SystemExit, match="has 2 tokens, and needs at least 520"):
        tune(b"one two")
    with pytest.raises(SystemExit):
        tune("one two".encode("utf-16"))
    assert "text.txt as UTF-8 text" in capsys.readouterr().err
