"""Finds the best documents for a query, without summing floats over the whole catalogue.

Rounded weights, which a common term has for every document, find the few that can be among the
best. Only those get their exact scores.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

MAX_HITS = 50
_COMMON = 32  # A term is common if more than one in this many documents contain it.
_UNITS = 64  # per 1 of weight. A common term's weight is under 3.5, so it fits a byte in units.
_HEAVIEST = 15 * _UNITS  # a bound on any term's weight, among 2**21 documents
_BLOCKS = 4096


class Postings(NamedTuple):
    """The documents that contain one term, and what the term adds to their scores."""

    documents: np.ndarray  # int32[count], rising
    weights: np.ndarray  # float32[count]: what the term adds to their scores
    rounded: np.ndarray  # uint8 for every document if the term is common, and otherwise empty
    most: int  # the largest value in `rounded`, or 0

    @classmethod
    def of(cls, documents: np.ndarray, weights: np.ndarray, total: int) -> "Postings":
        """Returns the postings of a term in a catalogue of `total` documents.

        `documents` is int32[count] in rising order, and `weights` is float32[count].
        """
        rounded = np.zeros(_rounded_length(len(documents), total), np.uint8)
        if len(rounded):
            rounded[documents] = np.ceil(weights * _UNITS)
        return cls(documents, weights, rounded, int(rounded.max(initial=0)))

    @classmethod
    def read(cls, data: np.ndarray, count: int, total: int) -> "Postings":
        """Returns the postings of a term that `count` of `total` documents contain.

        `data` is uint8[bytes], and begins with the arrays `documents`, `weights` and `rounded`.
        """
        documents, weights = data[: 4 * count], data[4 * count : 8 * count]
        rounded = data[8 * count :][: _rounded_length(count, total)]
        return cls(
            documents.view(np.int32), weights.view(np.float32), rounded, int(rounded.max(initial=0))
        )


def _rounded_length(count: int, total: int) -> int:
    """Returns the length of `rounded` for a term that `count` of `total` documents contain."""
    is_common = count * _COMMON > total
    return _padded(total) if is_common else 0


def _padded(total: int) -> int:
    """Rounds up to a multiple of 4, which keeps the arrays that follow in the file aligned."""
    return total + -total % 4


def best(terms: Sequence[tuple[Postings, int]], order: np.ndarray) -> list[int]:
    """Returns the numbers of up to `MAX_HITS` documents that match a query, with the best first.

    `terms` holds each term's postings and how often the query has the term. `order` is
    int[documents], and ties go to the document with the lowest value in it.
    """
    candidates = _candidates(terms, len(order))
    scores = np.zeros(len(candidates), np.float32)
    for (documents, weights, *_), repeats in terms:
        # Leaving out the last document keeps every index within the array.
        at = documents[:-1].searchsorted(candidates)
        scores += weights[at] * repeats * (documents[at] == candidates)
    ranked = np.lexsort((order[candidates], -scores))
    return candidates[ranked[:MAX_HITS]].tolist()


def _dense_sums(terms: Sequence[tuple[Postings, int]], wide: np.dtype) -> Iterator[np.ndarray]:
    """Yields arrays whose sum is what the common terms add to each document's rounded score.

    Widening bytes to the dtype `wide` is slow, so terms are first added in groups whose sums fit in
    a byte.
    """
    groups: list[list[Postings]] = []
    for term, repeats in sorted(terms, key=lambda pair: -pair[0].most):
        if term.most * repeats > 255:
            yield term.rounded * wide.type(repeats)
        elif term.most:
            room = 255 - term.most * repeats
            for group in groups:
                if sum(member.most for member in group) <= room:
                    group.extend([term] * repeats)
                    break
            else:
                groups.append([term] * repeats)
    for first, *others in groups:
        if not others:
            yield first.rounded
            continue
        total = first.rounded + others.pop().rounded  # a new array, so it is safe to add in place
        for term in others:
            total += term.rounded
        yield total


def _candidates(terms: Sequence[tuple[Postings, int]], total: int) -> np.ndarray:
    """Returns the documents that can be among the best, as int32[candidates] in rising order."""
    words = sum(repeats for _, repeats in terms)
    blocks = min(_BLOCKS, _padded(total))
    size = blocks * math.ceil(total / blocks)
    scores = np.zeros(size, np.promote_types(np.min_scalar_type(words * _HEAVIEST), np.uint16))
    for part in _dense_sums(terms, scores.dtype):
        scores[: len(part)] += part
    for (documents, weights, rounded, _), repeats in terms:
        if not len(rounded):
            np.add.at(scores, documents, (np.ceil(weights * _UNITS) * repeats).astype(scores.dtype))
    reached = 0  # a score that at least `MAX_HITS` documents reach
    if blocks > MAX_HITS:
        block_maxima = scores.reshape(-1, blocks).max(0)
        reached = int(np.sort(block_maxima)[-MAX_HITS])
    # Each word has added less than one unit too much to a score, and summing in float32 is off by
    # far less than another.
    return np.flatnonzero(scores >= max(reached - words - 1, 1)).astype(np.int32)
