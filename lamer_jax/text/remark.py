"""Cuts the remark out of a reflection, on the device."""

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.text.grammar import REMARK_TAG, Grammar
from lamer_jax.text.ids import Ids, Pieces, join
from lamer_jax.text.vocabulary import Vocabulary

_OPEN, _CLOSE = f"<{REMARK_TAG}>".encode(), f"</{REMARK_TAG}>".encode()


class RemarkCutter:
    """Keeps the sampled ids between the tags, and respells in bytes those that straddle a tag."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, capacity: int) -> None:
        spellings = vocabulary.spellings
        self.capacity = capacity
        self._longest = max(map(len, spellings))

        # Each token spelled out in one-byte tokens, -1 where the vocabulary has none.
        plain = np.array([i not in vocabulary.control for i in range(len(spellings))])
        byte_token = {s[0]: i for i, s in enumerate(spellings) if len(s) == 1 and plain[i]}
        self._bytes = Pieces([[byte_token.get(b, -1) for b in s] for s in spellings])
        self._plain = plain
        self._continues = np.array([s[:1] != b"" and s[0] & 0xC0 == 0x80 for s in spellings])

        # How far into a token a tag ends (0: none does), given the part of a tag that precedes
        # the token. Only tokens with a ">" get a column of their own.
        parts = sorted({state.pending for state in grammar.states})
        closers = [i for i, s in enumerate(spellings) if b">" in s]
        self._part = np.array([parts.index(state.pending) for state in grammar.states])
        self._column = np.zeros(len(spellings), np.int32)
        self._column[closers] = np.arange(1, len(closers) + 1)
        columns = [b"", *(spellings[i] for i in closers)]
        self._tag_ends = np.array([[_tag_ends(p.encode(), s) for s in columns] for p in parts])

    def __call__(self, reply: Ids, states: jax.Array) -> Ids:
        """Takes a well-formed reflection, and the grammar's state before each of its tokens."""
        return self.with_cut(reply, states)[0]

    def with_cut(self, reply: Ids, states: jax.Array) -> tuple[Ids, jax.Array]:
        """Returns the remark, and whether it was too long."""
        tokens, index = reply.tokens, jnp.arange(len(reply.tokens))
        sizes = jnp.where(index < reply.length, jnp.asarray(self._bytes.lengths)[tokens], 0)
        ends = jnp.cumsum(sizes)
        starts = ends - sizes
        opens, closes = jnp.asarray(self._tag_ends)[
            jnp.asarray(self._part)[abs(states)], jnp.asarray(self._column)[tokens]
        ].T
        first = jnp.where((opens > 0) & (sizes > 0), starts + opens, 0).max()
        stop = (starts + closes)[reply.length - 1] - len(_CLOSE)

        # The bytes of each token that lie inside the tags.
        skipped = jnp.maximum(first - starts, 0)
        inside = jnp.maximum(jnp.minimum(ends, stop) - starts - skipped, 0)
        inside = jnp.where(jnp.asarray(self._plain)[tokens], inside, 0)
        whole = (inside == sizes) & (inside > 0)

        # Slices of two pools, the reply and the respellings, joined as indices into both.
        respelled = len(tokens) + jnp.asarray(self._bytes.starts)[tokens] + skipped
        room = len(tokens) + 2 * self._longest
        sources = join(
            jnp.arange(len(tokens) + len(self._bytes.pool)),
            jnp.where(whole, index, respelled),
            jnp.where(whole, 1, inside),
            min(room, self.capacity + 1),
        )
        remark = jnp.where(
            sources.tokens < len(tokens),
            tokens.at[sources.tokens].get(mode="clip"),
            jnp.asarray(self._bytes.pool).at[sources.tokens - len(tokens)].get(mode="clip"),
        )
        return self._capped(remark, sources.length), sources.length > self.capacity

    def _capped(self, remark: jax.Array, length: jax.Array) -> Ids:
        """Cuts before a token that starts a character, and leaves out bytes with no token."""
        remark = jnp.pad(remark, (0, self.capacity + 1 - len(remark)))
        index = jnp.arange(self.capacity + 1)
        boundary = (index == length) | ((index < length) & ~jnp.asarray(self._continues)[remark])
        kept = (index < jnp.where(boundary, index, 0).max()) & (remark >= 0)
        return join(remark, index, kept.astype(jnp.int32), self.capacity)


def _tag_ends(before: bytes, token: bytes) -> tuple[int, int]:
    """Where in `token` the last opening tag and the first closing tag end, or 0."""
    text, closing, _ = (before + token).partition(_CLOSE)
    opening = text.rfind(_OPEN)
    return (
        opening + len(_OPEN) - len(before) if opening >= 0 else 0,
        len(text + closing) - len(before) if closing else 0,
    )
