"""QCN as its authors' published code computes it, which is not quite what their paper says.

Run: python train.py --config=qcn_cifar10 --config.model.name=examples/authors_qcn.py:AuthorsQCN
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

import hyperjax as hj
from hyperjax import capsules

PRIMARY_CAPSULES = 6
QCN_GAIN = 0.33
UNIT_VARIANCE_GAIN = (16 / PRIMARY_CAPSULES) ** 0.5


class AuthorsQCN(hj.Classifier):
    """Each field is one departure from ``qcn``. With all of them off, it is ``qcn``.

    Attributes:
        raw_input: The first convolution sees pixels from 0 to 255.
        raw_target: The decoder, which ends in a sigmoid, is asked for grey pixels from 0 to 255.
        softmax_lengths: The margin loss sees a softmax of the lengths.
        route_over_inputs: Couplings sum to 1 over the inputs, and the transform has variance 1.
    """

    raw_input: bool = True
    raw_target: bool = True
    softmax_lengths: bool = True
    route_over_inputs: bool = True

    @nn.compact
    def __call__(self, batch: hj.Batch) -> tuple[jax.Array, jax.Array]:
        """One loss an example, and the scores."""
        primary = capsules.DensePrimaryCapsules(PRIMARY_CAPSULES, name="primary")
        routing = capsules.RoutedCapsules(
            self.num_classes,
            softmax_over="inputs" if self.route_over_inputs else "outputs",
            gain=UNIT_VARIANCE_GAIN if self.route_over_inputs else QCN_GAIN,
            name="routing",
        )
        classes = routing(primary(255 * batch.images if self.raw_input else batch.images))
        scores = capsules.length(classes)
        scores = nn.softmax(scores) if self.softmax_lengths else scores
        target = 255 * batch.pixels.mean(-1, keepdims=True) if self.raw_target else batch.pixels
        drawn = capsules.DenseDecoder(target.shape[1:], name="decoder")(classes, batch.labels)
        errors = jnp.square(drawn - target).sum((1, 2, 3))
        return capsules.margin_loss(scores, batch.labels) + 0.0005 * errors, scores

    def losses(self, batch: hj.Batch, train: bool) -> tuple[jax.Array, jax.Array]:
        return self(batch)

    def scores(self, images: jax.Array) -> jax.Array:
        # The labels reach only the loss, which jit drops with the decoder.
        return self(hj.Batch(images, jnp.zeros(len(images), int), images))[1]
