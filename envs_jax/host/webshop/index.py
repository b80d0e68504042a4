"""Turns the official files into an index, once, in a single pass over each."""

import array
import collections
import contextlib
import hashlib
import json
import os
import random
import sqlite3
from pathlib import Path

import filelock
import numpy as np

from envs_jax.host.webshop import files, goals, search
from envs_jax.host.webshop.files import Files, Instruction
from envs_jax.host.webshop.ranking import Postings
from envs_jax.splits import partition

MAX_PRODUCTS = 2**21
MAX_GOALS = 2**26
SPLITS = ("train", "validation", "test")
_FORMAT = 2  # Raise it when the same files would give another index.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE products (number INTEGER PRIMARY KEY, price REAL, json TEXT);
    CREATE TABLE instructions (first_goal INTEGER PRIMARY KEY, product INT, cap REAL, json TEXT);
    CREATE TABLE attributes (json TEXT PRIMARY KEY, goals INT);
    CREATE TABLE terms (term TEXT PRIMARY KEY, start INT, documents INT);
    CREATE TABLE arrays (name TEXT PRIMARY KEY, data BLOB);
"""


def default_cache() -> Path:
    """Returns the folder that holds indexes, unless the caller chooses another."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lamer-jax/webshop"


def indexed(sources: Files, seed: int, cache: Path) -> Path:
    """Returns the path of the index of these files, which is built unless it is up to date.

    `seed` draws the prices and caps, and `cache` is the folder that holds indexes.
    """
    paths = [path.resolve() for path in sources if path]
    versions = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, paths)]
    name = _digest([list(map(str, paths)), seed])
    version = _digest([versions, _FORMAT])
    target = cache / f"{name}-{version}.sqlite"
    partial = cache / f"{name}.partial"
    if target.exists():
        return target
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache / f"{name}.lock"):
            if target.exists():  # Another process has built it while this one waited.
                return target
            for outdated in [partial, *cache.glob(f"{name}-*")]:
                outdated.unlink(missing_ok=True)
            try:
                with contextlib.closing(sqlite3.connect(partial)) as db:
                    _build(db, postings_file(target), sources, random.Random(seed))
                    db.commit()
                for path in (partial, postings_file(target)):
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
                if not target.exists():
                    postings_file(target).unlink(missing_ok=True)
    except (OSError, sqlite3.OperationalError) as error:
        raise ValueError(
            f"Cannot write WebShop's index to {cache}: {error}. Make room there, or set "
            "XDG_CACHE_HOME to another folder."
        ) from None
    return target


def postings_file(index: Path) -> Path:
    """Returns the path of an index's postings, which all workers map into shared memory."""
    return index.with_suffix(".postings")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _build(db: sqlite3.Connection, postings: Path, sources: Files, rng: random.Random) -> None:
    """Fills the database `db`, and writes the search terms' postings to the file `postings`."""
    db.executescript(_SCHEMA)
    attributes, instructions = _side_files(sources)
    indexer = search.Indexer()
    numbers: dict[str, int] = {}  # of the products, by asin
    content = hashlib.sha256()
    for product in files.read_products(sources.products):
        if product.asin in numbers:
            continue
        if len(numbers) == MAX_PRODUCTS:
            raise ValueError(
                f"{sources.products} has over {MAX_PRODUCTS:,} products, which is the limit. Use a "
                "file with fewer products."
            )
        numbers[product.asin] = len(numbers)
        if product.asin in attributes:
            product = product._replace(attributes=json.loads(attributes.pop(product.asin)))
        price = rng.uniform(*product.prices) if len(product.prices) > 1 else product.prices[0]
        product_json = json.dumps(product)
        row = numbers[product.asin], price, product_json
        db.execute("INSERT INTO products VALUES (?, ?, ?)", row)
        content.update(product_json.encode())
        indexer.add(search.document(product))
    if not numbers:
        raise ValueError(f"{sources.products} holds no product. Download it again.")

    # As in the original, caps are drawn after all prices.
    by_number = {numbers[asin]: text for asin, text in instructions.items() if asin in numbers}
    _add_goals(db, sources, by_number, rng)
    content.update(json.dumps(sorted(by_number.items())).encode())
    with postings.open("wb") as file:
        for term, documents, weights in indexer.postings():
            db.execute("INSERT INTO terms VALUES (?, ?, ?)", [term, file.tell(), len(documents)])
            entry = Postings.of(documents, weights, len(numbers))
            arrays = entry.documents, entry.weights, entry.rounded
            file.writelines(part.data for part in arrays)
        file.write(content.digest())  # A file that was cut short, or is of other data, lacks it.
    # Each product's rank by asin, which breaks ties in a search.
    order = np.argsort([numbers[asin] for asin in sorted(numbers)]).astype(np.int32)
    db.execute("INSERT INTO arrays VALUES ('order', ?), ('digest', ?)", [order, content.digest()])


def _side_files(sources: Files) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the attributes and the instructions, each by asin.

    The values are JSON, which takes far less memory than lists.
    """
    attributes, instructions = {}, {}
    for asin, names, synthetic in files.read_attributes(sources.attributes):
        if names is not None:
            attributes[asin] = json.dumps(names)
        if synthetic and not sources.human:
            instructions[asin] = json.dumps(synthetic)
    if sources.human:
        instructions = {asin: json.dumps(human) for asin, human in files.read_human(sources.human)}
    return attributes, instructions


def _add_goals(
    db: sqlite3.Connection, sources: Files, instructions: dict[int, str], rng: random.Random
) -> None:
    """Stores the instructions with their caps, each attribute's count, and each goal's splits.

    `instructions` holds each product's instructions as JSON, by the product's number.
    """
    # Two hashes for each goal, one for each way to split.
    by_goal, by_product = array.array("I"), array.array("I")
    uses = collections.Counter[str]()
    for number in sorted(instructions):
        query = "SELECT price, json FROM products WHERE number = ?"
        price, text = db.execute(query, [number]).fetchone()
        product = files.Product(*json.loads(text))
        for instruction in map(Instruction._make, json.loads(instructions[number])):
            cap = goals.draw_cap(price, rng)
            count = goals.count(product, instruction)
            if len(by_goal) + count > MAX_GOALS:
                raise ValueError(
                    f"{sources.products} has over {MAX_GOALS:,} goals, which is the limit. The "
                    f"product {product.asin} adds {count:,} of them. Use fewer products or options."
                )
            if count:
                row = len(by_goal), number, cap, json.dumps(instruction)
                db.execute("INSERT INTO instructions VALUES (?, ?, ?, ?)", row)
                by_goal.frombytes(goals.hashes(product, instruction).tobytes())
                by_product.extend([goals.text_hash(product.asin)] * count)
                for attribute in instruction.attributes:
                    uses[json.dumps(attribute)] += count
    if not by_goal:
        raise ValueError(
            f"{sources.human or sources.attributes} has no instruction for any product in "
            f"{sources.products}. Use files that belong together (docs/webshop.md)."
        )
    db.executemany("INSERT INTO attributes VALUES (?, ?)", uses.items())
    for name, hashes in (("goal", by_goal), ("product", by_product)):
        labels = np.zeros(len(hashes), np.uint8)
        for split, members in partition(np.asarray(hashes)).items():
            if split in SPLITS:
                labels[members] = SPLITS.index(split)
        db.execute("INSERT INTO arrays VALUES (?, ?)", [name, labels])
