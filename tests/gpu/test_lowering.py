"""What the trainer's steps become for a GPU. Lowering them needs neither a card nor CUDA."""

import re

import jax
import jax.numpy as jnp
import pytest

import hyperjax as hj
from benchmarks import gpu_compile, hlo, programs
from benchmarks.programs import Case
from hyperjax.errors import UserError
from hyperjax.native import library
from hyperjax.training.config import packaged_configs, resolve

CAPSULES = {"model.width": 4, "model.precision": "highest"}
RESNET = {"model.width": 12, "model.blocks": (1,), "model.precision": "highest"}


def lowered_steps(case):
    steps = programs.trace(case, jax.devices())
    return [programs.lower_for_cuda(each.traced).as_text() for each in steps.values()]


def precisions(text):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution)\b.*", text)
    return {"HIGHEST" in product for product in products}


@pytest.mark.parametrize(
    ("kernels", "case"),
    [
        ("", Case("qcn_cifar10_fast", CAPSULES)),
        ("", Case("qcn_mnist", CAPSULES | {"model.name": "capsnet", "dtype": "bfloat16"})),
        ("none", Case("qcn_mnist", CAPSULES | {"model.name": "qcn_plus"})),
        ("", Case("qphm_asl", RESNET)),
        ("none", Case("vphm_cifar10", RESNET | {"model.name": "vect18"})),
    ],
    ids=str,
)
def test_steps_stay_on_the_gpu_and_every_product_takes_the_precision(kernels, case, monkeypatch):
    monkeypatch.setenv(library.VARIABLE, kernels)
    for text in lowered_steps(case):
        assert "stablehlo.convolution" in text
        assert precisions(text) == {True}


@pytest.mark.parametrize(("method", "precision"), [("block", None), ("matmul", "highest")])
def test_forced_backends_take_the_precision_too(method, precision):
    model = hj.models.create("qcn_plus", width=2, method=method, precision=precision)
    images = jnp.ones((1, 23, 23, 1))
    variables = jax.eval_shape(model.init, jax.random.key(0), images)
    text = programs.lower_for_cuda(jax.jit(model.apply).trace(variables, images)).as_text()
    assert (False in precisions(text)) == (precision is None)


def test_an_unknown_precision_is_refused_with_the_config():
    with pytest.raises(UserError, match=r"precision must be .*'highest'; got 'higest'"):
        resolve("quickstart", {"model.precision": "higest"})


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: jax.pure_callback(abs, x, x), "callback"),
        (lambda x: jax.debug.print("{}", x), "callback"),
        (lambda x: jax.ffi.ffi_call("hyperjax_baseline", x)(x), "hyperjax_baseline"),
    ],
)
def test_a_program_that_leaves_the_gpu_is_refused(function, cause):
    with pytest.raises(ValueError, match=cause):
        programs.lower_for_cuda(jax.jit(function).trace(jnp.ones(3)))


def test_every_config_is_compiled_at_a_known_shape():
    assert {case.config for case in gpu_compile.cases()} == set(packaged_configs())
    for name in packaged_configs():
        assert resolve(name).data.source in programs.SOURCES


def test_kernels_are_counted_with_their_bytes_and_turns():
    text = """
%fused (a: f32[8]) -> f32[8] {
  ROOT %inner = f32[8]{0} negate(%a)
}
%turn (p: (f32[8])) -> (f32[8]) {
  %p = (f32[8]{0}) parameter(0)
  %v = f32[8]{0} get-tuple-element(%p), index=0
  ROOT %each = (bf16[2,3]{1,0}, /*index=1*/pred[5]{0}) fusion(%v), kind=kLoop, calls=%fused
}
ENTRY %main (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  %w = (f32[8]{0}) while(%x), condition=%fused, body=%turn, config={"known_trip_count":{"n":"2"}}
  %conv = (f32[]{}, u8[99]{0}) custom-call(%x, %x), custom_call_target="__cudnn$convForward"
  %sum = f32[8]{0} all-reduce-start(%x), to_apply=%fused
  ROOT %done = f32[8]{0} all-reduce-done(%sum)
}
"""
    each = ("each", "own", 32 + 12 + 5, 8)
    rest = [("conv", "library", 68, 16), ("sum", "collective", 64, 8)]
    assert hlo.kernels(text) == [each, each, *rest]
