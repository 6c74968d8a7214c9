"""Run as a module, on four devices: gradients under each way of splitting the work."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import hyperjax as hj
from hyperjax.backends import tiled
from hyperjax.testing import assert_close, random_like
from tests.layers.public import PUBLIC

SPLIT, WHOLE = PartitionSpec("batch"), PartitionSpec()
RUN = ("WhiteningBatchNorm", "HyperRNN")
# These stack Flax's dense layers, which refuse kernels that are split both ways.
WHOLE_PARAMETERS = ("DenseDecoder", "CapsuleNet", "ConvNet")


def check(module, shape):
    x = random_like(np.zeros((8, *shape), np.float32))
    variables = jax.jit(module.init)(jax.random.key(0), x)

    def gradients(variables, x, module=module):
        def loss(variables):
            return sum(jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(module.apply(variables, x)))

        return jax.grad(loss)(variables)["params"]

    expected = jax.jit(gradients, static_argnums=2)(variables, x, module.clone(method="block"))
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("batch",), (kind,))
        split = jax.device_put(x, NamedSharding(mesh, SPLIT))
        with jax.set_mesh(mesh):
            assert_close(jax.jit(gradients)(variables, split), expected, what=f"{kind} gradient")

    mapped = jax.shard_map(gradients, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=WHOLE)
    assert_close(jax.jit(mapped)(variables, split), expected, what="shard_map")

    parts = jax.pmap(gradients, in_axes=(None, 0))(variables, x.reshape(4, 2, *shape))
    assert_close(jax.tree.map(lambda part: np.sum(np.asarray(part), 0), parts), expected)
    print(type(module).__name__)


def split(x, mesh, names):
    """``x``, with each axis in ``names`` split over that mesh axis, if its size is even."""
    spec = [names.get(axis) if size % 2 == 0 else None for axis, size in enumerate(x.shape)]
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))


def check_explicit_axes(name, mesh):
    """JAX refuses a sharding while it traces, so only a few cases are also run."""
    entry = PUBLIC[name]
    variables, x = entry.variables, entry.x

    @jax.jit
    def gradients(variables, x):
        y, backward = jax.vjp(entry, variables, x)
        return y, backward(jnp.sin(y))

    # Each axis of the input is split in some case, and so are the ends of each parameter.
    inputs = [split(x, mesh, {axis: "a", axis + 1: "b"}) for axis in range(0, x.ndim, 2)]
    by_ends = jax.tree.map(lambda v: split(v, mesh, {v.ndim - 2: "a", v.ndim - 1: "b"}), variables)
    cases = [(variables, each) for each in inputs]
    if variables and name not in WHOLE_PARAMETERS:
        cases.append((by_ends, split(x, mesh, {0: "a"})))
    expected = gradients(variables, x) if name in RUN else None
    with jax.set_mesh(mesh):
        for case in cases:
            y, _ = gradients.eval_shape(*case)
            assert y.sharding.spec[0] == case[1].sharding.spec[0], f"{name} gathers the batch"
        if name in RUN:  # The last case leaves the input whole along one axis of the mesh.
            assert_close(gradients(*cases[-1]), expected, what=name)


def check_copies_count_once(name, axis):
    """Splits one axis of the input, and leaves copies along the mesh's other axis."""
    entry, mesh = PUBLIC[name], jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    entry = dataclasses.replace(entry, subject=entry.subject.clone(method="block"))
    gradients = jax.jit(jax.grad(lambda *args: jnp.sin(entry(*args)).sum()))
    found = gradients(entry.variables, split(entry.x, mesh, {axis: "a"}))
    assert_close(found, gradients(entry.variables, entry.x), what=name)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    tiled._CHUNK_ELEMENTS = 2000
    check(hj.QuaternionConv(8, (3, 3), method="factored_winograd"), (7, 6, 4))
    check(hj.QuaternionConv(8, (3, 3), strides=2), (7, 6, 4))
    check(hj.models.create("qcn", 3, width=3), (10, 11, 2))
    check_copies_count_once("PHMConv", 0)
    check_copies_count_once("QuaternionConv", 1)
    for name in PUBLIC:
        check_explicit_axes(name, jax.make_mesh((2, 2), ("a", "b")))
        print(name)
