"""The small Flax transformer that the language-model examples train on packed rows."""

import jax
import numpy as np
from flax import nnx

WIDTH = 64


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.before_attention = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.before_mlp = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, keep_rngs=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.before_attention(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.before_mlp(x))))


class Transformer(nnx.Module):
    def __init__(self, vocabulary_size: int, length: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocabulary_size, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(length, WIDTH, rngs=rngs)
        self.first = Layer(rngs)
        self.second = Layer(rngs)
        self.out = nnx.Linear(WIDTH, vocabulary_size, rngs=rngs)

    def __call__(self, tokens: jax.Array, segment_ids: jax.Array, positions: jax.Array) -> jax.Array:
        """The logits of each next token. A token attends to the earlier tokens of its own document only."""
        same_document = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
        mask = same_document & np.tri(tokens.shape[1], dtype=bool)
        x = self.tokens(tokens) + self.positions(positions)
        return self.out(self.second(self.first(x, mask), mask))
