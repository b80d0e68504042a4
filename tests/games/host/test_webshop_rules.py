"""The WebShop engine on made-up catalogues. See also tests/conformance/test_webshop.py."""

import json
import math
import random
import re

import numpy as np
import pytest

from envs_jax.host import ANY_TEXT
from envs_jax.host.webshop import WebShop, index, nouns, ranking, search, stream, write_catalogue
from envs_jax.host.webshop.session import parse
from lamer_jax import LamerError, load_config, train
from lamer_jax.text.vocabulary import symbolic

PRODUCTS, ATTRIBUTES = "items_shuffle.json", "items_ins_v2.json"


@pytest.fixture
def data(tmp_path, own_cache):
    write_catalogue(tmp_path / "data", 60, words=12)
    return tmp_path / "data"


def open_shop(data, **settings):
    return WebShop(data, nouns="rule", **settings)


def test_actions_are_parsed_as_by_the_originals_pattern():
    rng = random.Random(0)
    for _ in range(5000):
        action = "".join(rng.choices("[[]]aB \n", k=rng.randrange(9)))
        found = re.match(r"(.+)\[(.+)\]", action)
        assert parse(action) == ((found[1], found[2].lower()) if found else ("", "")), action


def test_streaming_agrees_with_json_and_refuses_every_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_CHUNK", 7)
    rng, path = random.Random(0), tmp_path / "a.json"
    for _ in range(20):
        whole = {
            f"k{i}é": [rng.random(), {"a": "".join(rng.choices('}],"\\√ ', k=5))}]
            for i in range(rng.randrange(4))
        }
        text = json.dumps(whole, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        path.write_text(text, "utf-8")
        assert dict(stream.entries(path, "{}")) == whole
        path.write_bytes(text.encode()[: rng.randrange(len(text.encode()))])
        with pytest.raises(ValueError, match="not a whole JSON object"):
            list(stream.entries(path, "{}"))


def test_search_is_bm25(data):
    catalogue = open_shop(data).catalogue
    products = [catalogue.product(n) for n in range(len(catalogue))]
    documents = [search.terms(search.document(product)) for product in products]
    mean = sum(d.total() for d in documents) / len(documents)
    assert max(d.total() for d in documents) < 40  # Lucene rounds longer lengths.

    def score(query, document):
        total = 0
        for term in search.terms(query).elements():
            found, count = sum(term in d for d in documents), document[term]
            rarity = math.log(1 + (len(documents) - found + 0.5) / (found + 0.5))
            total += rarity * count / (count + 0.9 * (0.6 + 0.4 * document.total() / mean))
        return total

    for query in ["red lamps", "washable washable boots", "small synthetic", "the", "zzz"]:
        best = sorted(filter(None, (score(query, d) for d in documents)), reverse=True)[:50]
        assert [score(query, documents[n]) for n in catalogue.search(query)] == pytest.approx(best)


@pytest.mark.parametrize("total", [1, 49, 51, 5000, 20_001])
def test_the_ranking_is_that_of_summing_every_weight(total):
    rng = np.random.default_rng(total)
    order = rng.permutation(total)
    for _ in range(40):
        terms, scores = [], np.zeros(total, np.float32)
        for share in 10 ** rng.uniform(-3, 0, rng.integers(25)):
            documents = np.union1d(np.flatnonzero(rng.random(total) < share), [rng.integers(total)])
            shares = rng.choice(rng.uniform(0.001, 1, rng.choice([1, 3, 999])), len(documents))
            weights = (np.log(total / len(documents) + 0.001) * shares).astype(np.float32)
            repeats = int(rng.choice([1, 1, 1, 2, 500]))
            terms.append((ranking.Postings.of(documents.astype(np.int32), weights, total), repeats))
            scores[documents] += weights * repeats
        expected = [n for n in np.lexsort((order, -scores))[:50] if scores[n]]
        assert ranking.best(terms, order) == expected


def test_postings_that_were_cut_short_are_refused(data):
    open_shop(data)
    (path,) = index.default_cache().glob("*.postings")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="is damaged"):
        open_shop(data)


@pytest.mark.parametrize("split_by", ["goal", "product"])
def test_held_out_goals_never_train(data, split_by):
    shop = open_shop(data, split_by=split_by)
    splits = [shop.tasks(split).tolist() for split in index.SPLITS]
    assert sorted(task for split in splits for task in split) == shop.tasks().tolist()

    def identity(goal):
        return goal.product.asin if split_by == "product" else goal.text.split(", and price")[0]

    seen = [{identity(shop.goal(task)) for task in split} for split in splits]
    assert all(seen) and sum(map(len, seen)) == len(set.union(*seen))


@pytest.mark.parametrize(("reward", "near_miss"), [("sparse", 0), ("shaped", 1)])
def test_a_task_keeps_its_goal_and_pays_once(data, reward, near_miss):
    shop = open_shop(data, reward=reward)
    task = next(task for task in shop.tasks() if len(shop.goal(task).options) == 2)
    goal, opening = shop.goal(task), shop.reset(task)
    find = [f"search[{goal.product.title}]", f"CLICK[{goal.product.asin}]"]
    *_, bought = map(shop.step, [*find, "click[buy now]"])
    assert (bought.score, bought.reward, bought.won) == (3 / 5, near_miss * 3 / 5, False)
    assert shop.reset(task) == opening == open_shop(data).reset(task)
    options = [f"click[{value}]" for value in goal.options.values()]
    *_, won, again = map(shop.step, [*find, *options, "click[buy now]", "click[buy now]"])
    assert (won.reward, won.won, again.reward) == (10, True, 0)


def test_any_walk_stays_in_the_shop_and_in_its_symbols(data):
    shop, rng = open_shop(data, terse=True), random.Random(0)
    words = symbolic(shop.symbols())
    for task in rng.choices(shop.tasks(), k=100):
        seen = shop.reset(task)
        while not seen.done and rng.random() < 0.97:
            assert shop.step(rng.choice(["", "click[nothing]", "buy now"])).actions == seen.actions
            seen = shop.step(rng.choice(seen.actions).replace(ANY_TEXT, "red lamp"))
            assert words.decode(words.encode(seen.text)) == seen.text and 0 <= seen.score <= 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(data, encoding):
    clean = open_shop(data).digest()
    for path in data.iterdir():
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert open_shop(data).digest() == clean


def test_the_index_is_kept_until_a_file_changes(data, monkeypatch):
    before = open_shop(data).digest()
    with monkeypatch.context() as patch:
        patch.delattr(index, "_build")
        assert open_shop(data).digest() == before
    (data / PRODUCTS).write_text((data / PRODUCTS).read_text().replace("lamp", "torch"))
    assert open_shop(data).digest() != before
    assert len(list(index.default_cache().glob("*.sqlite"))) == 1


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (PRODUCTS, None, "holds no items_shuffle_1000.json"),
        (ATTRIBUTES, None, "items_ins_v2.json is missing"),
        (PRODUCTS, lambda text: text[:3000], "items_shuffle.json is not a whole JSON list: after"),
        (ATTRIBUTES, lambda text: text[:-5], "items_ins_v2.json is not a whole JSON object"),
        (PRODUCTS, lambda _: "<!DOCTYPE html>Quota exceeded", "Download it again"),
        (PRODUCTS, lambda _: "[]", "holds no product"),
        (PRODUCTS, lambda text: text.replace('"name"', '"title"'), "product 1: name is missing"),
        (PRODUCTS, lambda text: text.replace("$", "EUR "), "has no price"),
        (ATTRIBUTES, lambda text: text.replace('"S0', '"B0'), "files that belong together"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing(data, name, change, message):
    if change:
        (data / name).write_text(change((data / name).read_text()))
    else:
        (data / name).unlink()
    config = load_config("webshop_tiny", {"env.data": data, "env.products": None})
    with pytest.raises(LamerError, match=message):
        train(config, data / "run")
    assert not (data / "run").exists()
    assert {path.suffix for path in index.default_cache().iterdir()} <= {".lock"}


def test_limits(data, monkeypatch):
    for name, message in (("MAX_GOALS", "over 50 goals"), ("MAX_PRODUCTS", "over 50 products")):
        monkeypatch.setattr(index, name, 50)
        with pytest.raises(ValueError, match=message):
            open_shop(data)


def test_the_tagger_is_chosen_and_never_replaced(data, monkeypatch):
    with pytest.raises(LamerError, match=r"set env\.nouns to spacy or rule"):
        load_config("webshop_tiny", {"env.nouns": None})
    monkeypatch.setattr(nouns, "_MODEL", "no_such_model")
    with pytest.raises(ValueError, match="The noun tagger spacy needs"):
        WebShop(data, nouns="spacy")
