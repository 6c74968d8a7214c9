"""`hj.convert`. A model whose real kernels are exact Kronecker sums must keep its outputs."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

import hyperjax as hj
from hyperjax.models import custom
from hyperjax.testing import assert_close, random_like
from tests.data.refusals import refused
from tests.weights.attentive import NNXAttentive

KEY, X = jax.random.key(0), random_like(np.zeros((2, 3, 8), "f"))
CAUSAL = np.broadcast_to(np.float32([1, 1, 0])[:, None, None], (3, 8, 8))
PROJECTIONS = [f"attention/{name}" for name in ("query", "key", "value", "out")]
# (a + bi)(x + yi), as matrices that multiply (x, y) from the right.
COMPLEX = np.array([[[1, 0], [0, 1]], [[0, 1], [-1, 0]]])


def kronecker_sum(rng, *shape, rule=None):
    """``(..., in, out)``, of two terms. All the leading axes share their rule."""
    rule = rng.normal(size=(2, 2, 2)) if rule is None else rule
    parts = rng.normal(size=(2, *shape[:-2], shape[-2] // 2, shape[-1] // 2))
    return np.float32(sum(map(np.kron, rule, parts)) / 4)


def exact_kernel(rng, name, shape, rule=None):
    draw = functools.partial(kronecker_sum, rng, rule=rule)
    if name in ("query", "key", "value"):
        return draw(shape[0], shape[1] * shape[2]).reshape(shape)
    if name in ("out", "general"):
        return draw(shape[0] * shape[1], np.prod(shape[2:])).reshape(shape)
    if name == "einsum":  # Its kernel is (heads, in, dim), and its result (dim, ..., heads).
        return draw(8, 8).reshape(8, 4, 2).transpose(2, 0, 1)
    if name == "grouped":
        return np.concatenate(draw(2, *shape[:-1], shape[-1] // 2), -1)
    if name == "stack":
        return np.stack([draw(*shape[1:]) for _ in range(shape[0])])
    if name.startswith("masked"):  # What the mask drops is no Kronecker sum, and must not count.
        return np.where(CAUSAL, draw(*shape), np.float32(rng.normal(size=shape)))
    return draw(*shape)


def exact(shapes, rule=None):
    rng, flat = np.random.default_rng(0), flatten_dict(random_like(shapes))
    for path, array in flat.items():
        if path[-1] == "kernel":
            name = "stack" if "stack" in path else ("", *path)[-2]
            flat[path] = exact_kernel(rng, name, array.shape, rule)
    return unflatten_dict(flat)


def filled(make, draw=random_like):
    model = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
    nnx.update(model, draw(nnx.to_pure_dict(nnx.state(model, nnx.Param))))
    return model


def drawn(model, *inputs):
    return random_like(jax.eval_shape(model.init, KEY, *inputs))


@jax.jit
def call(model, x):
    return model(x)


def kernel_sizes(tree):
    return sum(x.size for path, x in flatten_dict(tree).items() if path[-1] == "kernel")


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.Dense(8, name="dense")(x)), None


class Renamed(nn.Dense):
    use_bias: bool = False


class Everything(nn.Module):
    """Its layers stand side by side, so that none hides a fault of another."""

    @nn.compact
    def __call__(self, x):
        shared = Renamed(8, name="shared")
        stack = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return [
            shared(shared(x)),
            nn.MultiHeadAttention(2, name="attention")(x),
            nn.DenseGeneral((2, 3), axis=(2, 0), name="general")(x),
            nn.Einsum((2, 8, 4), "...c, hcd -> d...h", name="einsum")(x),
            nn.Conv(12, 2, feature_group_count=2, name="grouped")(x),
            nn.Conv(8, 3, mask=CAUSAL, name="masked")(x),
            nn.ConvTranspose(4, 2, (2,), transpose_kernel=True, name="up")(x),
            nn.remat(nn.Dense)(4, name="remat")(x),
            stack(name="stack")(x, None)[0],
        ]


class NNXEverything(nnx.Module):
    def __init__(self, rngs):
        self.shared = nnx.Linear(8, 8, use_bias=False, rngs=rngs)
        self.twice = nnx.List([self.shared])
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.general = nnx.LinearGeneral((2, 8), (2, 3), axis=(2, 0), rngs=rngs)
        self.einsum = nnx.Einsum("...c, hcd -> d...h", (2, 8, 4), (4, 2), rngs=rngs)
        self.grouped = nnx.Conv(8, 12, 2, feature_group_count=2, rngs=rngs)
        self.masked = nnx.ConvTranspose(8, 8, 3, rngs=rngs)
        self.up = nnx.ConvTranspose(8, 4, 2, 2, transpose_kernel=True, rngs=rngs)
        self.stack = nnx.vmap(lambda rngs: nnx.Linear(8, 8, rngs=rngs))(rngs.split(2))

    def __call__(self, x):
        steps = nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        layers = self.attention, self.general, self.einsum, self.grouped, self.masked, self.up
        return [self.twice[0](self.shared(x)), steps(self.stack, x), *(f(x) for f in layers)]


RULES = [({"n": 2}, None), pytest.param({"algebra": "complex"}, COMPLEX, marks=pytest.mark.slow)]


@pytest.mark.parametrize(("options", "rule"), RULES)
def test_every_kind_of_linen_layer_keeps_its_values(options, rule):
    model = Everything()
    variables = exact(jax.eval_shape(model.init, KEY, X), rule)
    small = hj.convert(model, variables, X, **options)
    assert small.skipped == {} and len(small.errors) == 12 and small.error < 1e-6
    assert 2 * kernel_sizes(small.variables) == kernel_sizes(variables)
    outputs = [jax.jit(m.apply)(v, X) for m, v in (small[:2], (model, variables))]
    assert_close(*outputs, 1e-5)


@pytest.mark.parametrize(("options", "rule"), RULES)
def test_every_kind_of_nnx_layer_keeps_its_values(options, rule):
    model = filled(NNXEverything, lambda shapes: exact(shapes, rule))
    model.masked.mask = nnx.data(jnp.asarray(CAUSAL))
    small = hj.convert(model, **options)
    assert small.skipped == {} and len(small.errors) == 11 and small.error < 1e-6
    assert small.model.twice[0] is small.model.shared and type(model.shared) is nnx.Linear
    sizes = [kernel_sizes(nnx.to_pure_dict(x)) for x in (small.variables, nnx.state(model))]
    assert 2 * sizes[0] == sizes[1]
    assert_close(call(small.model, X), call(model, X), 1e-5)


@pytest.mark.slow
def test_a_copy_can_be_prepared_and_expanded_again():
    model = Everything()
    small = hj.convert(model, drawn(model, X), X, n=2)
    real = hj.to_real(small.model, small.variables, X)
    expected = jax.jit(model.apply)(real, X)
    assert_close(hj.prepare(small.model, small.variables, X)(X), expected, 1e-5)
    assert hj.from_real(small.model, real, X).error < 1e-6

    model = filled(NNXEverything)
    small = hj.convert(model, X, n=2)
    nnx.update(model, hj.to_real(small.model))
    assert_close(hj.prepare(small.model, X)(X), call(model, X), 1e-5)


def test_a_fixed_algebra_gives_the_least_squares_fit():
    model = filled(lambda rngs: nnx.Linear(8, 12, rngs=rngs))
    small = hj.convert(model, algebra="quaternion")
    a, b, c, d = np.eye(4)
    # The Hamilton product, with a row for each component of the input.
    blocks = np.array([[a, b, c, d], [-b, a, d, -c], [-c, -d, a, b], [-d, c, -b, a]])
    real = np.asarray(model.kernel[...]).reshape(4, 2, 4, 3).swapaxes(1, 2).reshape(16, 6)
    parts, squares, *_ = np.linalg.lstsq(blocks.reshape(16, 4), real)
    assert type(small.model) is hj.nnx.QuaternionDense
    assert_close(small.model.kernel[...], parts.reshape(4, 2, 3), 1e-6)
    assert small.errors == {"": pytest.approx(squares.sum() ** 0.5 / np.linalg.norm(real))}


def test_a_learned_rule_misses_only_the_smallest_singular_values():
    model = nn.Dense(12)
    variables = drawn(model, X)
    small = hj.convert(model, variables, X)
    rows = variables["params"]["kernel"].reshape(4, 2, 4, 3).swapaxes(1, 2).reshape(16, 6)
    values = np.linalg.svd(rows, compute_uv=False)
    assert small.error == pytest.approx(np.linalg.norm(values[4:]) / np.linalg.norm(values), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("cell", [nn.OptimizedLSTMCell, nn.GRUCell])
def test_a_recurrent_cell_keeps_its_values(cell):
    model = nn.RNN(cell(4))
    variables = exact(jax.eval_shape(model.init, KEY, X))
    small = hj.convert(model, variables, X, n=2)
    assert small.skipped == {} and len(small.errors) == len(variables["params"]["cell"])
    assert_close(small.model.apply(small.variables, X), model.apply(variables, X), 1e-5)


class Doubling(nn.Dense):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Awkward(nn.Module):
    @nn.compact
    def __call__(self, x, with_extra=False):
        encoder = nn.Dense(4, name="encoder")
        x = encoder(x) @ encoder.variables["params"]["kernel"].T
        x += self.param("positions", nn.initializers.zeros, x.shape[1:])
        x = nn.LayerNorm()(nn.Dense(8, name="fine")(x))
        later = nn.vmap(nn.Dense, variable_axes={"params": 1}, split_rngs={"params": True})
        layers = [
            nn.Dense(7, name="odd"),
            nn.Conv(8, 3, feature_group_count=8, name="depthwise"),
            nn.Conv(8, 3, mask=np.tri(8) * CAUSAL, name="channel_mask"),
            nn.Conv(8, 3, mask=jnp.ones((3, 8, 8)), name="computed_mask"),
            nn.ConvLocal(8, 3, name="local"),
            nn.Dense(8, dot_general=functools.partial(jax.lax.dot_general), name="hooked"),
            nn.DenseGeneral(8, batch_dims=(0,), name="batched"),
            nn.Einsum((3, 8, 8), "btc,tcd->btd", name="einsum"),
            nn.WeightNorm(nn.Dense(8, name="normed")),
            hj.QuaternionDense(8, name="quaternion"),
            Doubling(8, name="doubling"),
            later(8, name="later"),
            *([nn.Dense(8, name="extra")] if with_extra else []),
        ]
        return [layer(x) for layer in layers], nn.Embed(4, 8, name="embed").attend(x)


def assert_reasons(skipped, **phrases):
    assert skipped.keys() == phrases.keys()
    assert {name: skipped[name] for name in phrases if phrases[name] not in skipped[name]} == {}


def test_each_linen_matrix_that_stays_is_listed_with_its_reason():
    variables = drawn(Awkward(), X) | {"notes": {"kept": np.ones((2, 2))}}
    variables["params"]["extra"] = drawn(nn.Dense(8), X)["params"]
    small = hj.convert(Awkward(), variables, X, n=2)
    assert list(small.errors) == ["fine"]
    assert_reasons(
        small.skipped,
        encoder="other code reads it",
        positions="Awkward computes with it",
        odd="n=2 does not divide its output features, 7",
        depthwise="each group's input features, 1",
        channel_mask="whole hypercomplex elements",
        computed_mask="NumPy",
        local="ConvLocal",
        hooked="dot_general",
        batched="batch axes",
        einsum="no product with one matrix",
        normed="WeightNorm",
        quaternion="hypercomplex already",
        doubling="Doubling",
        later="axis 0",
        extra="does not reach",
        embed="embedding",
    )
    before, after = flatten_dict(variables), flatten_dict(small.variables)
    assert after.keys() - before.keys() == {("params", "fine", "rule")}
    assert all(np.array_equal(x, after[path]) for path, x in before.items() if "fine" not in path)
    jax.eval_shape(functools.partial(small.model.apply, with_extra=True), small.variables, X)


class Square(nnx.Linear):
    def __init__(self, features, rngs):
        super().__init__(features, features, rngs=rngs)


class NNXAwkward(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = nnx.Embed(8, 8, rngs=rngs), Square(8, rngs)
        self.head.kernel = self.embed.embedding
        self.encoder, self.fine = nnx.Linear(8, 4, rngs=rngs), Square(8, rngs)
        self.lora = nnx.LoRALinear(8, 8, lora_rank=2, rngs=rngs)
        self.cell = nnx.GRUCell(8, 4, rngs=rngs)
        self.later = nnx.vmap(lambda rngs: Square(8, rngs), out_axes=1)(rngs.split(2))
        self.norms = nnx.vmap(lambda rngs: nnx.BatchNorm(8, rngs=rngs))(rngs.split(2))

    def __call__(self, x):
        return self.head(self.encoder(self.fine(x)) @ self.encoder.kernel[...].T)


def test_each_nnx_matrix_that_stays_is_listed_with_its_reason():
    small = hj.convert(filled(NNXAwkward), X)
    assert small.errors.keys() == {"fine", "cell/dense_i", "cell/dense_h"}
    assert small.model.head.kernel is small.model.embed.embedding
    assert_reasons(
        small.skipped,
        embed="embedding",
        head="tied to those of embed",
        encoder="other code reads it",
        later="axis 0",
        lora="LoRALinear",
        **{f"lora/lora/lora_{part}": "LoRA computes with it" for part in "ab"},
    )


def test_patterns_choose_the_layers():
    model = filled(functools.partial(NNXAttentive, 4))
    small = hj.convert(model, include=["attention", "h*"], exclude=["*/out", "head"])
    assert small.errors.keys() == {*PROJECTIONS[:3], "hidden"}
    assert_reasons(small.skipped, stack="include=", head="exclude=", **{PROJECTIONS[3]: "exclude="})
    for key in ("include", "exclude"):
        with refused(f"'query' in {key}= matches no layer", "'attention/query'"):
            hj.convert(model, **{key: ["head", "query"]})


def test_the_original_outlives_the_copys_arrays_and_both_keep_their_types():
    class Frozen(nnx.Param):
        pass

    model = filled(functools.partial(NNXAttentive, 3), lambda x: jax.device_put(random_like(x)))
    model.hidden.kernel = Frozen(np.ones((8, 4), jnp.bfloat16), note="kept")
    before = jax.tree.map(np.array, nnx.state(model))
    small = hj.convert(model)
    kernel = small.model.hidden.kernel
    assert (type(kernel), kernel.dtype, kernel.note) == (Frozen, jnp.bfloat16, "kept")
    for array in jax.tree.leaves(small.variables):
        array.delete()
    jax.tree.map(np.testing.assert_array_equal, nnx.state(model), before)


@pytest.mark.slow
def test_adapters_are_merged_first():
    model = filled(lambda rngs: nnx.Sequential(nnx.Linear(8, 8, rngs=rngs)))
    model.layers[0].kernel.set_value(jnp.zeros((8, 8)))
    hj.nnx.add_adapters(model, n=2, rngs=nnx.Rngs(0))
    nnx.update(model, random_like(nnx.state(model, hj.nnx.AdapterParam)))
    assert_close(call(hj.convert(model, n=2).model, X), call(model, X), 1e-5)
    assert hasattr(model.layers[0], "adapter")


@pytest.mark.slow
def test_a_linen_copy_works_when_bound_within_another_model_and_converted_again():
    model = nn.MultiHeadAttention(2)
    variables = exact(jax.eval_shape(model.init, KEY, X))
    expected, half = model.apply(variables, X), hj.convert(model, variables, X, n=2, include="key")
    small = hj.convert(half.model, half.variables, X, n=2)
    assert small.skipped == {"key": "it is hypercomplex already"}
    assert_close(small.model.bind(small.variables)(X), expected, 1e-5)
    nested = {"params": {"layers_0": half.variables["params"]}}
    assert_close(nn.Sequential([half.model]).apply(nested, X), expected, 1e-5)


@pytest.mark.slow
def test_the_trainers_form_of_an_nnx_model_converts():
    model, x = custom.create(NNXAttentive, 2, {}), random_like(np.zeros((2, 12, 12, 1), "f"))
    variables = exact(jax.eval_shape(model.init, KEY, x))
    small = hj.convert(model, variables, x, n=2, exclude="head")
    assert small.errors.keys() == {*PROJECTIONS, "stack", "hidden"}
    assert_close(small.model.apply(small.variables, x), model.apply(variables, x), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "cnn", "qcn", "efficient_capsnet"])
def test_a_named_model_converts(name):
    sizes = {"width": 4} | ({"blocks": (1,)} if name == "resnet18" else {})
    model, x = hj.models.create(name, 3, **sizes), np.ones((1, 28, 28, 1), "f")
    variables = drawn(model, x)
    small = hj.convert(model, variables, x, n=2)
    matrices = [path[1:] for path, x in flatten_dict(variables).items() if x.ndim > 1]
    listed = small.errors.keys() | small.skipped.keys()
    assert all({"/".join(path), "/".join(path[:-1])} & listed for path in matrices)
    assert not any("fails" in reason for reason in small.skipped.values())
    shapes = [jax.eval_shape(m.apply, v, x) for m, v in (small[:2], (model, variables))]
    assert shapes[0] == shapes[1]


@pytest.mark.slow
def test_the_names_of_sharded_axes_carry_over():
    names, init = ("rows", "heads", None), nn.initializers.lecun_normal()
    model = nn.DenseGeneral((2, 4), kernel_init=nn.with_partitioning(init, names))
    small = hj.convert(model, model.init(KEY, X), X)
    for variables in (small.variables, jax.eval_shape(small.model.init, KEY, X)):
        assert variables["params"]["kernel"].names == (None, "rows", "heads")

    explicit = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((1, 1), names[:2], explicit)):
        metadata = {"out_sharding": names}
        layer = nnx.LinearGeneral(8, (2, 4), kernel_metadata=metadata, rngs=nnx.Rngs(0))
        copy = hj.convert(layer).model
        assert copy.kernel.out_sharding == (None, "rows", "heads")
        assert copy.kernel[...].sharding.spec == jax.P(None, "rows", "heads")
        for each in (copy, hj.convert(nnx.Linear(8, 8, rngs=nnx.Rngs(0))).model):
            assert each(jnp.asarray(X), out_sharding=jax.P("rows")).sharding.spec[0] == "rows"


def test_bad_arguments_are_named():
    model, layer = nn.Dense(8), filled(lambda rngs: nnx.Sequential(Square(8, rngs)))
    variables = drawn(model, X)
    for kind, phrase, arguments, options in [
        (TypeError, "linen or NNX; got dict", [variables], {}),
        (TypeError, "example input", [model, variables], {}),
        (TypeError, "rank= is for a call", [layer], {"rank": 2}),
        (TypeError, "no variables", [layer, nnx.state(layer), X], {}),
        (ValueError, "at least 2; got 1", [layer], {"n": 1}),
        (ValueError, "4 components, not n=2", [layer], {"n": 2, "algebra": "quaternion"}),
        (ValueError, "Unknown algebra", [layer], {"algebra": "quarternion"}),
        (ValueError, "include= is empty", [layer], {"include": []}),
        (ValueError, "must have 'params'", [model, variables["params"], X], {}),
        (
            ValueError,
            r"kernel is \(8, 8\) and should be \(4, 8\)",
            [model, variables, X[..., :4]],
            {},
        ),
    ]:
        with pytest.raises(kind, match=phrase):
            hj.convert(*arguments, **options)
    layer.layers[0].kernel.set_value(np.full((8, 8), np.nan, "f"))
    with pytest.raises(ValueError, match="layers/0: the real kernel holds NaN"):
        hj.convert(layer)
