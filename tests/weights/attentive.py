"""The models of the runs in ``stored``, which have layers that `phm` once left real."""

import flax.linen as nn
from flax import nnx


class Attentive(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (1,), feature_group_count=2, name="grouped")(x.reshape(len(x), 18, 8))
        x = nn.MultiHeadAttention(2, name="attention")(x).mean(1)
        x = nn.Dense(4, name="hidden")(nn.WeightNorm(nn.Dense(4, name="normed"))(x))
        return nn.Dense(self.num_classes, name="head")(x)


class NNXAttentive(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.stack = nnx.vmap(lambda rngs: nnx.Linear(8, 8, rngs=rngs))(rngs.split(2))
        self.hidden, self.head = nnx.Linear(8, 4, rngs=rngs), nnx.Linear(4, num_classes, rngs=rngs)

    def __call__(self, x):
        x = self.attention(x.reshape(len(x), 18, 8)).mean(1)
        x = nnx.vmap(lambda layer: layer(x))(self.stack).mean(0)
        return self.head(self.hidden(x))
