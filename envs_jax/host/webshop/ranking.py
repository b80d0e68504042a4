"""The best documents for a query, without summing floats over the whole catalogue.

Rounded weights, which a common term has for every document, find the few that can be among the
best. Only those get their exact scores.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

MAX_HITS = 50
_COMMON = 32  # A term in more than one document of so many has a weight under 3.5,
_UNITS = 64  # which fits a byte in these units.
_HEAVIEST = 15 * _UNITS  # of any term, among 2**21 documents
_BLOCKS = 4096


class Postings(NamedTuple):
    documents: np.ndarray  # int32, rising
    weights: np.ndarray  # float32: what the term adds to their scores
    rounded: np.ndarray  # uint8 for every document if the term is common, and otherwise empty
    most: int  # the largest of those

    @classmethod
    def of(cls, documents: np.ndarray, weights: np.ndarray, total: int) -> "Postings":
        rounded = np.zeros(_room(len(documents), total), np.uint8)
        if len(rounded):
            rounded[documents] = np.ceil(weights * _UNITS)
        return cls(documents, weights, rounded, int(rounded.max(initial=0)))

    @classmethod
    def read(cls, data: np.ndarray, count: int, total: int) -> "Postings":
        """From the bytes that begin with its three arrays."""
        documents, weights = data[: 4 * count], data[4 * count : 8 * count]
        rounded = data[8 * count :][: _room(count, total)]
        return cls(
            documents.view(np.int32), weights.view(np.float32), rounded, int(rounded.max(initial=0))
        )


def _room(count: int, total: int) -> int:
    return (total + -total % 4) * (count * _COMMON > total)


def best(terms: Sequence[tuple[Postings, int]], order: np.ndarray) -> list[int]:
    """For each term's postings and how often the query has it. Ties go to the lowest `order`."""
    candidates = _candidates(terms, len(order))
    scores = np.zeros(len(candidates), np.float32)
    for (documents, weights, *_), repeats in terms:
        at = documents[:-1].searchsorted(candidates)
        scores += weights[at] * repeats * (documents[at] == candidates)
    return candidates[np.lexsort((order[candidates], -scores))[:MAX_HITS]].tolist()


def _dense_sums(terms: Sequence[tuple[Postings, int]], wide: np.dtype) -> Iterator[np.ndarray]:
    """Of the common terms. Widening bytes is slow, so as many as fit one are added first."""
    groups: list[list[Postings]] = []
    for term, repeats in sorted(terms, key=lambda each: -each[0].most):
        if term.most * repeats > 255:
            yield term.rounded * wide.type(repeats)
        elif term.most:
            room = 255 - term.most * repeats
            fits = (group for group in groups if sum(each.most for each in group) <= room)
            if (group := next(fits, None)) is None:
                groups.append(group := [])
            group += [term] * repeats
    for first, *others in groups:
        total = first.rounded + others.pop().rounded if others else first.rounded
        for term in others:
            total += term.rounded
        yield total


def _candidates(terms: Sequence[tuple[Postings, int]], total: int) -> np.ndarray:
    words, blocks = sum(repeats for _, repeats in terms), min(_BLOCKS, total + -total % 4)
    size = blocks * math.ceil(total / blocks)
    scores = np.zeros(size, np.promote_types(np.min_scalar_type(words * _HEAVIEST), np.uint16))
    for part in _dense_sums(terms, scores.dtype):
        scores[: len(part)] += part
    for (documents, weights, rounded, _), repeats in terms:
        if not len(rounded):
            np.add.at(scores, documents, (np.ceil(weights * _UNITS) * repeats).astype(scores.dtype))
    # So many documents reach this. Each word has added less than one unit too much to a score, and
    # summing in float32 is off by far less than another.
    reached = int(np.sort(scores.reshape(-1, blocks).max(0))[-MAX_HITS:][0]) * (blocks > MAX_HITS)
    return np.flatnonzero(scores >= max(reached - words - 1, 1)).astype(np.int32)
