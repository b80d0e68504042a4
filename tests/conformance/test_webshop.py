"""The WebShop engine against recordings of the original and of Lucene."""

import importlib.util
import json
import random
import statistics
from types import SimpleNamespace

import pytest

from envs_jax.host.webshop import Goal, WebShop, nouns, reward
from envs_jax.host.webshop.files import Product
from envs_jax.host.webshop.session import Session


def rows(path):
    found = [json.loads(line) for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    assert found
    return found


@pytest.fixture(scope="module")
def open_shop(recordings, tmp_path_factory):
    data, cache = recordings.parent / "webshop", tmp_path_factory.mktemp("index")
    return lambda **settings: WebShop(data, nouns="rule", cache=cache, **settings)


@pytest.fixture(scope="module")
def catalogue(open_shop):
    return open_shop().catalogue


@pytest.fixture(scope="module")
def title_nouns(recordings, catalogue):
    by_asin = json.loads((recordings / "webshop_title_nouns.json").read_text("utf-8-sig"))
    return {p.title: by_asin[p.asin] for p in map(catalogue.product, range(len(catalogue)))}


def as_product(row):
    texts = row["asin"], row["name"], row.get("description"), row.get("bullet_points")
    return Product(*texts, [], {}, "", row["query"], row["product_category"], row["attributes"])


def as_goal(row):
    wanted = row["attributes"], row["goal_options"], row["price_upper"]
    return Goal(row["instruction_text"], *wanted, as_product(row))


def test_rewards(recordings):
    for row in rows(recordings / "webshop_rewards.jsonl"):
        goal, bought = as_goal(row["goal"]), as_product(row["product"])
        tagged = {goal.product.title: row["goal_nouns"], bought.title: row["product_nouns"]}
        score = reward.score(goal, bought, row["price"], row["options"].values(), tagged.get)
        assert score == row["reward"], row["kind"]


def test_sessions(recordings, catalogue, title_nouns):
    numbers = {catalogue.product(n).asin: n for n in range(len(catalogue))}
    for row in rows(recordings / "webshop_sessions.jsonl"):
        fixed = SimpleNamespace(
            product=catalogue.product,
            search=lambda words, row=row: [numbers[asin] for asin in row["rankings"][words]],
            price=lambda n, row=row: row["prices"][catalogue.product(n).asin],
        )
        session = Session(fixed, title_nouns.get, as_goal(row["goal"]))
        for step in [row, *row["steps"]]:
            page = session.step(step["action"]) if "action" in step else session.page
            assert page.text == step["observation"], row["name"]
            assert list(page.clickables) == step["available"]["clickables"], row["name"]
            assert page.search_bar == step["available"]["has_search_bar"]
            assert (page.score, page.done) == (step.get("reward", 0), step.get("done", False))


def test_goals(recordings, open_shop):
    for row in rows(recordings / "webshop_goals.jsonl"):
        shop = open_shop(seed=row["seed"])
        tasks = shop.tasks().tolist()
        random.Random(row["seed"]).shuffle(tasks)
        assert len(tasks) == row["n_goals"]
        goal, expected = shop.goal(tasks[row["index"]]), row["goal"]
        assert goal[:4] == as_goal(expected)[:4]
        product = goal.product
        facts = product.asin, product.title, product.category, product.query, product.path
        names = "asin", "name", "category", "query", "product_category"
        assert facts == tuple(expected[name] for name in names)
        assert shop.weight(tasks[row["index"]]) == pytest.approx(expected["weight"])


def test_human_goals(recordings, open_shop):
    shop = open_shop(goals="human")
    ours = [shop.goal(task) for task in shop.tasks()]
    recorded = [row["goal"] for row in rows(recordings / "webshop_rewards.jsonl")]

    def uncapped(goal):  # The recordings' caps were drawn without a seed.
        return goal.product.asin, goal.text.split(", and price")[0], goal.attributes, goal.options

    assert len(ours) == 13
    for goal in map(as_goal, recorded):
        assert isinstance(goal.options, dict) or uncapped(goal) in map(uncapped, ours)


def test_search(recordings, catalogue):
    first, overlap = [], []
    for row in rows(recordings / "webshop_search.jsonl"):
        ours = [catalogue.product(n).asin for n in catalogue.search(row["query"])]
        lucene = [asin for asin, _ in row["hits"]]
        first.append(ours[:1] == lucene[:1])
        overlap += [asin in ours[:10] for asin in lucene[:10]]
    print(f"first hit {sum(first)} of {len(first)}, top ten {sum(overlap)} of {len(overlap)}")
    assert sum(first) >= 0.97 * len(first)
    assert sum(overlap) >= 0.98 * len(overlap)


def test_the_goals_own_product_does_not_always_win(open_shop, title_nouns):
    shop = open_shop()
    goals = [shop.goal(task) for task in shop.tasks()]
    scores = [reward.score(g, g.product, 0, g.options.values(), title_nouns.get) for g in goals]
    assert (scores.count(1), len(scores)) == (6452, 6910)
    for by in ("goal", "product"):
        tasks = open_shop(split_by=by).tasks
        for split in ("train", "validation", "test"):
            ceiling = statistics.fmean(scores[task] == 1 for task in tasks(split))
            print(f"ceiling by {by}, {split}: {ceiling:.1%}")
        trained = {goals[task].product.asin for task in tasks("train")}
        known = [goals[task].product.asin in trained for task in tasks("test")]
        print(f"by {by}, {sum(known)} of {len(known)} test goals have a product of training")
        assert any(known) == (by == "goal")


@pytest.mark.slow
@pytest.mark.ci
def test_spacy_finds_the_recorded_nouns(title_nouns):
    if not importlib.util.find_spec("en_core_web_sm"):
        pytest.skip("needs spaCy and en_core_web_sm")
    tagger = nouns.tagger("spacy")
    assert {title: list(tagger(title)) for title in title_nouns} == title_nouns
