"""BM25 as Lucene computes it, with its English analyzer."""

import array
import collections
import functools
from collections.abc import Iterator

import numpy as np
import regex
import scipy.sparse
import Stemmer

from envs_jax.host.webshop.files import Product

STOP_WORDS = frozenset(
    regex.findall(
        r"\w+",
        """a an and are as at be but by for if in into is it no not of on or such that the their
        then there these they this to was will with""",
    )
)
_K1, _B = 0.9, 0.4
# Unicode's word rules, nearly: `3.5mm`, `1,000` and `size:xl` are one word, and so is each emoji.
_WORD = regex.compile(
    r"""[\p{Han}\p{Hiragana}\p{Extended_Pictographic}\u2605]
    | [\p{L}\p{Nd}_] (?: [\p{L}\p{Nd}\p{M}_]++
        | (?<=\p{L}) [.:'\u2019] (?=\p{L}) | (?<=\d) [.,;'\u2019] (?=\d) )*+""",
    regex.VERBOSE,
)


def _term(word: str, stemmer: Stemmer.Stemmer) -> str | None:
    """Returns the stem of a lower-case word without its possessive, or `None` for a stop word."""
    if word.endswith(("'s", "\u2019s")):
        word = word[: -len("'s")]
    if word in STOP_WORDS:
        return None
    return stemmer.stemWord(word) if len(word) > 2 else word


@functools.lru_cache(2**14)
def _query_term(word: str) -> str | None:
    # Each call makes its own stemmer, because threads may not share one.
    return _term(word, Stemmer.Stemmer("porter", 0))


def terms(text: str) -> collections.Counter[str]:
    """Returns how often each search term occurs in `text`."""
    return collections.Counter(filter(None, map(_query_term, _WORD.findall(text.lower()))))


def document(product: Product) -> str:
    """Returns the text by which a search finds the product."""
    options = ", and ".join(f"{name}: {', '.join(vs)}" for name, vs in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], options])


def _rounded(lengths: np.ndarray) -> np.ndarray:
    """Returns the documents' lengths, int[documents], rounded down as Lucene stores them.

    Lucene keeps a length in one byte: exact below 24, and then with four significant bits.
    """
    excess = np.maximum(lengths - 24, 0)
    shift = np.maximum(np.frexp(excess)[1] - 4, 0)
    return lengths - excess + (excess >> shift << shift)


class Indexer:
    """Counts the terms of documents, in 6 bytes for each distinct term of each."""

    def __init__(self) -> None:
        self._stemmer = Stemmer.Stemmer("porter", 0)
        self._terms: dict[str, int] = {}
        self._words: dict[str, int] = {}  # the column of a word's term, or -1 for a stop word
        # The counts form a sparse matrix [documents, terms] in CSR format.
        self._columns = array.array("i")
        self._counts = array.array("H")
        self._ends = array.array("i", [0])
        self._lengths = array.array("i")  # of the documents, without stop words

    def add(self, text: str) -> None:
        """Counts the terms of the next document. Documents are numbered from 0."""
        words = _WORD.findall(text.lower())
        for word in set(words).difference(self._words):
            term = _term(word, self._stemmer)
            self._words[word] = self._terms.setdefault(term, len(self._terms)) if term else -1
        counts = collections.Counter(map(self._words.__getitem__, words))
        stop_words = counts.pop(-1, 0)
        self._lengths.append(len(words) - stop_words)
        self._columns.extend(counts)
        self._counts.extend([min(count, 2**16 - 1) for count in counts.values()])
        self._ends.append(len(self._columns))

    def postings(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yields each term, its documents as int32[count], and its weights as float32[count].

        A weight is what the term adds to that document's score.
        """
        lengths = np.asarray(self._lengths)
        parts = tuple(map(np.asarray, (self._counts, self._columns, self._ends)))
        matrix = scipy.sparse.csr_array(parts, (len(lengths), len(self._terms))).tocsc()
        norms = _K1 * (1 - _B + _B * _rounded(lengths) / (lengths.mean() or 1))
        document_frequency = np.diff(matrix.indptr)
        idf = np.log1p((len(lengths) - document_frequency + 0.5) / (document_frequency + 0.5))
        for term, column in self._terms.items():
            span = slice(matrix.indptr[column], matrix.indptr[column + 1])
            documents, counts = matrix.indices[span], matrix.data[span]
            weights = idf[column] * counts / (counts + norms[documents])
            yield term, documents.astype(np.int32), weights.astype(np.float32)
