"""What is particular to a kind of target. The trainer asks the task, and has no branch for it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import betaincinv

_QUANTILES = 1024
_LEAST_SCORE = 1e-30  # Its logarithm and its inverse are finite in float32.


@dataclasses.dataclass(frozen=True)
class Classification:
    """One label an example. The fields after ``classes`` are the config keys of those names."""

    classes: int
    class_weights: tuple[float, ...] = ()
    label_smoothing: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    teacher_weight: float = 0.5
    teacher_temperature: float = 2.0

    @property
    def metrics(self) -> tuple[str, ...]:
        """The figures of an `Evaluation` that each epoch records, beside the loss."""
        return ("accuracy", "balanced_accuracy") if self.class_weights else ("accuracy",)

    def hits(self, scores: jax.Array, labels: jax.Array) -> jax.Array:
        return scores.argmax(-1) == labels

    def targets(self, labels: jax.Array) -> jax.Array:
        return jax.nn.one_hot(labels, self.classes, dtype=jnp.float32)

    def training_examples(
        self, keys: jax.Array, inputs: jax.Array, labels: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array | float]:
        """The inputs to train on, their soft targets, and the weight of each loss.

        ``keys`` holds a key for each example. Those where ``mask`` is false must come last.
        """
        targets = self.targets(labels)
        if self.mixup or self.cutmix:
            kept = jax.vmap(lambda key: self._kept(key, inputs.shape[1:-1]))(keys)
            share = kept.reshape(len(kept), -1).mean(1, keepdims=True)
            inputs = kept[..., None] * inputs + (1 - kept[..., None]) * _partners(inputs, mask)
            targets = share * targets + (1 - share) * _partners(targets, mask)
        weights: jax.Array | float = 1.0
        if set(self.class_weights) - {1.0}:
            # A loss is linear in its targets, so this weighs each class of a mixed example apart.
            weighted = targets * np.array(self.class_weights, np.float32)
            weights = weighted.sum(-1)
            targets = weighted / weighted.sum(-1, keepdims=True)
        if self.label_smoothing:
            targets = (1 - self.label_smoothing) * targets + self.label_smoothing / self.classes
        return inputs, jnp.clip(targets, 0, 1), weights  # Rounding may overshoot.

    def distilled(self, losses: jax.Array, scores: jax.Array, taught: jax.Array) -> jax.Array:
        """``losses``, blended with Hinton's T² · KL(teacher ‖ student) of the softened scores."""

        def softened(scores: jax.Array) -> jax.Array:
            logits = jnp.log(jnp.maximum(scores.astype(jnp.float32), _LEAST_SCORE))
            return jax.nn.log_softmax(logits / self.teacher_temperature)

        teacher, share = softened(taught), self.teacher_weight
        divergence = jnp.sum(jnp.exp(teacher) * (teacher - softened(scores)), -1)
        return (1 - share) * losses + share * self.teacher_temperature**2 * divergence

    def _kept(self, key: jax.Array, sides: tuple[int, ...]) -> jax.Array:
        """How much of an example stays at each position."""
        choice, draw, *corner = jax.random.uniform(key, (2 + len(sides),), jnp.float32)
        if not self.cutmix:
            return jnp.full(sides, _larger_share(self.mixup, draw))
        scale = (1 - _larger_share(self.cutmix, draw)) ** (1 / len(sides))
        is_inside = jnp.ones(sides, bool)
        for side, at, where in zip(sides, jnp.indices(sides, sparse=True), corner, strict=True):
            length = jnp.round(scale * side)
            start = jnp.floor(where * (side - length + 1))
            is_inside &= (start <= at) & (at < start + length)
        cut = 1 - is_inside.astype(jnp.float32)
        return jnp.where(choice < 0.5, _larger_share(self.mixup, draw), cut) if self.mixup else cut


def _partners(x: jax.Array, mask: jax.Array) -> jax.Array:
    """The next real example, so that padding, and with it the devices, make no difference."""
    has_next = jnp.roll(mask, -1).reshape(-1, *[1] * (x.ndim - 1))
    return jnp.where(has_next, jnp.roll(x, -1, 0), x[:1])


def _larger_share(alpha: float, uniform: jax.Array) -> jax.Array:
    """max(λ, 1 − λ) for λ ~ Beta(α, α). A table spares a GPU the loop in `jax.random.beta`."""
    levels = 0.5 + (np.arange(_QUANTILES) + 0.5) / (2 * _QUANTILES)
    table = jnp.asarray(betaincinv(alpha, alpha, levels), jnp.float32)
    return table[jnp.int32(uniform * _QUANTILES)]
