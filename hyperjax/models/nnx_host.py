"""Runs a user's NNX model inside a linen one, so that the trainer knows only one kind.

Its state becomes linen's variables, under the same paths. Its random streams are not stored: they
start from the step's key, as a linen model's do.
"""

import functools
import inspect
import operator
from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx, serialization
from flax.traverse_util import unflatten_dict

from hyperjax import walk
from hyperjax.layers import prepared as linen_prepared
from hyperjax.layers.spec import Shape, block_only, method_of
from hyperjax.models.classifier import Batch, Classifier
from hyperjax.nnx import prepared


class Host(Classifier):
    """``hosted_class(**arguments)``. With ``method="block"``, all our layers in it take that."""

    hosted_class: ClassVar[Any]
    arguments: tuple[tuple[str, Any], ...] = ()

    def __call__(
        self, images: jax.Array, train: bool = False, lengths: jax.Array | None = None
    ) -> jax.Array:
        return self._run("__call__", images, train, images, lengths)

    def scores(self, images: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        if not hasattr(self.hosted_class, "scores"):
            return super().scores(images)
        return self._run("scores", images, False, images, lengths)

    def losses(self, batch: Batch, train: bool) -> tuple[jax.Array, jax.Array]:
        if not hasattr(self.hosted_class, "losses"):
            return super().losses(batch, train)
        return self._run("losses", batch.images, train, batch)

    def pictures(self, batch: Batch) -> dict[str, jax.Array]:
        if not hasattr(self.hosted_class, "pictures"):
            return {}
        return self._run("pictures", batch.images, False, batch)

    @nn.nowrap
    def as_nnx(self, variables: Mapping[str, Any], shape: Shape) -> nnx.Module:
        """The user's module for examples of ``shape``, in evaluation mode."""
        model = self.module(variables, shape, jax.random.key(0))
        model.eval()
        return model

    @nn.nowrap
    def module(self, variables: Mapping[str, Any], shape: Shape, key: jax.Array) -> nnx.Module:
        """The user's module with ``variables``, and random streams made from ``key``."""
        graph, state = jax.eval_shape(lambda key: nnx.split(self.create_nnx(key, shape)), key)
        filled = []
        for index, (path, leaf) in enumerate(nnx.to_flat_state(state)):
            if isinstance(leaf, nnx.RngKey):
                value = jax.random.split(jax.random.fold_in(key, index), leaf.shape)
            elif isinstance(leaf, nnx.RngCount):
                value = jnp.zeros(leaf.shape, leaf.dtype)
            else:
                stored = functools.reduce(operator.getitem, _stored_at(path, leaf), variables)
                arrays = jax.tree.map(jnp.asarray, stored)
                value = serialization.from_state_dict(_value(leaf), arrays)
            filled.append((path, leaf.replace(value) if isinstance(leaf, nnx.Variable) else value))
        return nnx.merge(graph, nnx.from_flat_state(filled), copy=True)

    @nn.nowrap
    def create_nnx(self, key: jax.Array, shape: Shape) -> nnx.Module:
        """The user's module, with fresh variables."""
        offered = {"num_classes": self.num_classes, "input_shape": shape, "rngs": nnx.Rngs(key)}
        with nnx.use_eager_sharding(False):  # The trainer gives every device all the variables.
            return self.hosted_class(
                **dict(self.arguments), **_accepted_by(self.hosted_class.__init__, offered)
            )

    @nn.nowrap
    def _run(
        self, method: str, images: jax.Array, train: bool, argument: Any, lengths: Any = None
    ) -> Any:
        shape = images.shape[1:]
        if self.is_initializing():
            self._store(_arrays(self.create_nnx(self.make_rng("params"), shape)))
        key = self.make_rng("dropout") if train or self.has_rng("dropout") else jax.random.key(0)
        own_key, call_key = jax.random.split(key)
        model = self.module(self.variables, shape, own_key)
        (model.train if train else model.eval)()

        def call(model: nnx.Module) -> Any:
            function = getattr(model, method)
            offered = {"train": train, "rngs": nnx.Rngs(call_key)}
            offered |= {} if lengths is None else {"lengths": lengths}
            with block_only(method_of(self) == "block"):
                return function(argument, **_accepted_by(function, offered))

        if weights := linen_prepared.find_or_keep(self, lambda: prepared.gather(model, call)):
            prepared.attach(model, weights)
        known = _arrays(model).keys()
        walk.hosted(model)
        result = call(model)
        if not self.is_initializing():
            now = _arrays(model)  # What the call has sown is an output, and no state.
            self._store({path: now[path] for path in known if path[0] != "params"})
        return result

    @nn.nowrap
    def _store(self, arrays: Mapping[walk.Path, Any]) -> None:
        for collection, tree in unflatten_dict(arrays).items():
            if self.is_mutable_collection(collection):
                for name, value in tree.items():
                    self.put_variable(collection, name, value)


@functools.lru_cache(maxsize=64)  # Equal hosts share their compiled code.
def host_of(kind: type) -> type[Host]:
    """A host that bears the name and the module of ``kind``, which messages show."""
    return type(kind.__name__, (Host,), {"hosted_class": kind, "__module__": kind.__module__})


def _accepted_by(function: Any, offered: Mapping[str, Any]) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in names}


def _stored_at(path: tuple[Any, ...], leaf: Any) -> walk.Path:
    if isinstance(leaf, nnx.Param):
        return "params", *map(str, path)
    return "batch_stats" if isinstance(leaf, nnx.BatchStat) else "state", *map(str, path)


def _arrays(model: nnx.Module) -> dict[walk.Path, Any]:
    """All of the state but the random streams."""
    leaves = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    return {
        _stored_at(path, leaf): serialization.to_state_dict(_value(leaf)) for path, leaf in leaves
    }


def _value(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
