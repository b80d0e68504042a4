"""Cuts the remark out of a reflection, on the device."""

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.text.grammar import REMARK_TAG, Grammar
from lamer_jax.text.ids import Ids, Pieces, join
from lamer_jax.text.vocabulary import Vocabulary

_OPEN = f"<{REMARK_TAG}>".encode()
_CLOSE = f"</{REMARK_TAG}>".encode()


class RemarkCutter:
    """Extracts the remark from a reflection's ids.

    It keeps the sampled ids between the tags, and respells in bytes a token that straddles a tag.
    `can_cut` is whether a remark could exceed `capacity`.
    """

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, capacity: int) -> None:
        spellings = vocabulary.spellings
        self.capacity = capacity
        self._longest = max(map(len, spellings))
        self.can_cut = grammar.longest + 2 * self._longest > capacity

        # Each token spelled out in one-byte tokens, -1 where the vocabulary has none.
        plain = np.array([i not in vocabulary.control for i in range(len(spellings))])
        byte_token = {
            spelling[0]: token
            for token, spelling in enumerate(spellings)
            if len(spelling) == 1 and plain[token]
        }
        self._bytes = Pieces(
            [[byte_token.get(byte, -1) for byte in spelling] for spelling in spellings]
        )
        self._plain = plain
        self._visible = np.array([bool(spelling.strip()) for spelling in spellings])
        # Whether each token starts in the middle of a UTF-8 character.
        self._continues = np.array(
            [spelling != b"" and spelling[0] & 0xC0 == 0x80 for spelling in spellings]
        )

        # How far into a token a tag ends (0: none does), given the part of a tag that precedes
        # the token. Only tokens with a ">" get a column of their own.
        parts = sorted({state.pending for state in grammar.states})
        closers = [token for token, spelling in enumerate(spellings) if b">" in spelling]
        self._part = np.array([parts.index(state.pending) for state in grammar.states])
        self._column = np.zeros(len(spellings), np.int32)
        self._column[closers] = np.arange(1, len(closers) + 1)
        columns = [b"", *(spellings[i] for i in closers)]
        self._tag_ends = np.array(
            [[_tag_ends(part.encode(), spelling) for spelling in columns] for part in parts]
        )

    def __call__(self, reply: Ids, states: jax.Array) -> tuple[Ids, jax.Array]:
        """Returns the remark of a well-formed reflection, and whether it was too long.

        `states` is int[max_reply]: the grammar's state before each token of the reply.
        """
        tokens = reply.tokens
        index = jnp.arange(len(tokens))

        # Where each token, and the remark, starts and ends among the reply's bytes.
        sizes = jnp.where(index < reply.length, jnp.asarray(self._bytes.lengths)[tokens], 0)
        ends = jnp.cumsum(sizes)
        starts = ends - sizes
        tag_ends = jnp.asarray(self._tag_ends)
        rows = jnp.asarray(self._part)[abs(states)]
        columns = jnp.asarray(self._column)[tokens]
        opens, closes = tag_ends[rows, columns].T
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

    def is_blank(self, remark: Ids) -> jax.Array:
        """Returns whether a remark has nothing but white space."""
        within = jnp.arange(len(remark.tokens)) < remark.length
        return ~(jnp.asarray(self._visible)[remark.tokens] & within).any()

    def _capped(self, remark: jax.Array, length: jax.Array) -> Ids:
        """Cuts a remark to `capacity` between characters, and drops bytes that have no token."""
        remark = jnp.pad(remark, (0, self.capacity + 1 - len(remark)))
        index = jnp.arange(self.capacity + 1)
        boundary = (index == length) | ((index < length) & ~jnp.asarray(self._continues)[remark])
        kept = (index < jnp.where(boundary, index, 0).max()) & (remark >= 0)
        return join(remark, index, kept.astype(jnp.int32), self.capacity)


def _tag_ends(before: bytes, token: bytes) -> tuple[int, int]:
    """Returns where in `token` the last opening tag and the first closing tag end, or 0.

    `before` is the part of a tag that precedes the token.
    """
    text, closing, _ = (before + token).partition(_CLOSE)
    opening = text.rfind(_OPEN)
    opening_end = opening + len(_OPEN) - len(before) if opening >= 0 else 0
    closing_end = len(text + closing) - len(before) if closing else 0
    return opening_end, closing_end
