"""The best documents for a query, without summing floats over the whole catalogue.

Rounded weights, which a common term has for every document, find the few that can be among the
best. Only those get their exact scores.
"""

import math
from collections.abc import Sequence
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

    @classmethod
    def of(cls, documents: np.ndarray, weights: np.ndarray, total: int) -> "Postings":
        rounded = np.zeros(_room(len(documents), total), np.uint8)
        if len(rounded):
            rounded[documents] = np.ceil(weights * _UNITS)
        return cls(documents, weights, rounded)

    @classmethod
    def read(cls, data: np.ndarray, count: int, total: int) -> "Postings":
        """From the bytes that begin with its three arrays."""
        documents, weights = data[: 4 * count], data[4 * count : 8 * count]
        rounded = data[8 * count :][: _room(count, total)]
        return cls(documents.view(np.int32), weights.view(np.float32), rounded)


def _room(count: int, total: int) -> int:
    return (total + -total % 4) * (count * _COMMON > total)


def best(terms: Sequence[tuple[Postings, int]], order: np.ndarray) -> list[int]:
    """For each term's postings and how often the query has it. Ties go to the lowest `order`."""
    candidates = _candidates(terms, len(order))
    scores = np.zeros(len(candidates), np.float32)
    for (documents, weights, _), repeats in terms:
        at = documents[:-1].searchsorted(candidates)
        scores += weights[at] * repeats * (documents[at] == candidates)
    return candidates[np.lexsort((order[candidates], -scores))[:MAX_HITS]].tolist()


def _candidates(terms: Sequence[tuple[Postings, int]], total: int) -> np.ndarray:
    words, blocks = sum(repeats for _, repeats in terms), min(_BLOCKS, total + -total % 4)
    size = blocks * math.ceil(total / blocks)
    scores = np.zeros(size, np.promote_types(np.min_scalar_type(words * _HEAVIEST), np.uint16))
    for (documents, weights, rounded), repeats in terms:
        if len(rounded):
            scores[: len(rounded)] += (
                rounded * scores.dtype.type(repeats) if repeats > 1 else rounded
            )
        else:
            np.add.at(scores, documents, (np.ceil(weights * _UNITS) * repeats).astype(scores.dtype))
    # So many documents reach this. Each word has added less than one unit too much to a score, and
    # summing in float32 is off by far less than another.
    reached = int(np.sort(scores.reshape(-1, blocks).max(0))[-MAX_HITS:][0]) * (blocks > MAX_HITS)
    return np.flatnonzero(scores >= max(reached - words - 1, 1)).astype(np.int32)
