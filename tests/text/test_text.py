"""Prompts, the parser, masks and remarks, on scripted replies and without a model."""

import functools
import random

import jax
import numpy as np
import pytest
import transformers

from lamer_jax import LamerError, load_config
from lamer_jax.algorithm.build import assemble
from lamer_jax.rollout import progress
from lamer_jax.rollout.stepwise import Stepper
from lamer_jax.text.automaton import RUNNING
from lamer_jax.text.game import INVALID
from lamer_jax.tools.play import ByHand
from tests.helpers import plain
from tests.helpers.algorithms import (
    only_env,
)
from tests.helpers.dialogues import FREE, dialogue_for, padded, read, read_all
from tests.helpers.small_model import english_config


def mangled_action(rng):
    def number():
        return rng.choice(
            ["1", "2", "3", "4", "5", "0", "04", "-1", "11", "12", "13", "1 2", "987"]
        )

    parts = ["<action>", "(", number(), ",", number(), ")", "</action>"]
    noise = [" ", " ", "\n", "\t", "So ", ".", "<", ">", "é", "<action>", "</action>", "</act", "-"]
    noise += ["<ACTION>", "<remark>", "</remark>", "(1,1)", "<action>(2,2)", ",", ")", "٣", "< "]
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        parts.insert(rng.randrange(len(parts) + 1), rng.choice(noise))
    if rng.random() < 0.1:
        parts.pop(rng.randrange(len(parts)))
    return rng.choice(["", "I think ", "Use <action> tags. "]) + "".join(parts) + rng.choice(".\n ")


def mangled_remark(rng):
    words = ['"', "Avoid", " it", ".", " ", "é", "√", "\n", "<", ">", "</rem", "<action>", "(1, 2)"]
    parts = ["<remark>", *rng.choices(words, k=rng.randrange(5)), "</remark>"]
    if rng.random() < 0.2:
        parts.insert(rng.randrange(len(parts)), rng.choice(["<remark>", "</remark>"]))
    if rng.random() < 0.1:
        parts.pop(rng.choice([0, -1]))
    return rng.choice(["", "Well. ", "So "]) + "".join(parts) + rng.choice([".", "\n", ",", ""])


@pytest.mark.parametrize("size", [4, 12])
def test_the_parser_agrees_with_a_regular_expression(model_name, size):
    dialogue = dialogue_for(model_name, FREE | {"env.size": size})
    rng, vocabulary = random.Random(size), dialogue.vocabulary
    texts = [mangled_action(rng) for _ in range(1500)]
    replies = [plain.random_split(text, vocabulary, rng) for text in texts]
    replies += [vocabulary.encode(text) for text in texts]
    read_replies, _, outcomes = jax.device_get(read_all(dialogue.grammar, replies, False))

    def expected(text):
        if (cell := plain.parse_action(text)) == plain.INVALID:
            return INVALID
        on_board = min(cell) >= 1 and max(cell) <= size
        return (cell[0] - 1) * size + cell[1] - 1 if on_board else size * size

    assert outcomes.tolist() == [expected(text) for text in texts * 2]
    assert 0.2 < (outcomes == INVALID).mean() < 0.8
    for reply, length in zip(replies, read_replies.length, strict=True):
        assert "</action>" not in vocabulary.decode(reply[: length - 1])
        assert length == len(reply) or "</action>" in vocabulary.decode(reply[:length])


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["minesweeper_qwen3_4b", "sokoban_qwen3_4b"])
def test_the_papers_presets_on_qwens_vocabulary(qwen_folder, preset):
    real = only_env(assemble(load_config(preset, {"model.name": qwen_folder}))).dialogue
    words = real.vocabulary
    hello = [151644, 872, 198, 9707, 151645, 198, 151644, 77091, 198, 151667, 271, 151668, 271]
    assert [*words.before, *words.encode("Hello"), *words.after] == hello
    assert words.end == {151643, 151645}
    assert np.flatnonzero(real.grammar.allowed(1, None, 9)).tolist() == list(range(151669))
    # `lamer plan` has no tokenizer, and must still compile for the real lengths.
    planned = only_env(assemble(load_config(preset), shape_only=True)).dialogue
    assert planned.max_context == real.max_context == 2048 + 1024


def test_each_of_the_end_tokens_ends_a_reply(small_folder):
    dialogue = dialogue_for(small_folder, FREE)
    encode = dialogue.vocabulary.encode
    replies = [[*encode("So"), token, *encode("<action>(1,1)</action>")] for token in range(4)]
    read_replies, _, outcomes = read_all(dialogue.grammar, replies, False)
    # 2 is the tokenizer's, 0 and 3 are the generation config's, and 1 is no end token.
    assert outcomes.tolist() == [INVALID, 0, INVALID, INVALID]
    assert read_replies.length[np.array([0, 2, 3])].tolist() == [len(encode("So")) + 1] * 3


@pytest.mark.parametrize("capacity", [60, 3])
def test_a_remark_is_the_text_between_the_tags(model_name, capacity):
    dialogue = dialogue_for(model_name, FREE | {"prompt.remark_tokens": capacity})
    rng, vocabulary = random.Random(0), dialogue.vocabulary
    texts = [mangled_remark(rng) for _ in range(600)]
    replies = [plain.random_split(text, vocabulary, rng) for text in texts]
    read_replies, states, outcomes = read_all(dialogue.grammar, replies, True)
    remarks = jax.device_get(jax.jit(jax.vmap(dialogue.cut_remark))(read_replies, states)[0])
    cut = 0
    for text, outcome, tokens, length in zip(texts, outcomes.tolist(), *remarks, strict=True):
        expected, ours = plain.inside("remark", text), vocabulary.decode(tokens[:length])
        assert (outcome == INVALID) == (expected is None)
        if expected is not None and ours != expected:
            cut += 1
            assert expected.startswith(ours)  # so no character is cut in two
            assert length == capacity or not expected[len(ours)].isascii() or not ours.isascii()
    assert (cut > 0) == (capacity == 3)


def test_a_remark_keeps_its_ids_and_loses_control_tokens(small_folder):
    dialogue = dialogue_for(small_folder, FREE)
    encode = dialogue.vocabulary.encode
    letters, spelled = [encode(char)[0] for char in "Avoid"], encode("<|im_end|>")
    assert len(encode('>"')) == 1 and not set(spelled) & dialogue.vocabulary.control
    reply = [*encode('<remark>"'), *letters, 1, *spelled, *encode("</remark>")]
    read_replies, states, _ = read_all(dialogue.grammar, [reply], True)
    remark, _ = jax.vmap(dialogue.cut_remark)(read_replies, states)
    assert remark.tokens[0, : remark.length[0]].tolist() == [*encode('"'), *letters, *spelled]


@pytest.mark.parametrize(
    ("mask", "reasoning", "size"), [("grammar", True, 4), ("legal", True, 10), ("legal", False, 4)]
)
def test_any_walk_through_the_mask_is_well_formed_and_in_time(model_name, mask, reasoning, size):
    settings = {"reply.mask": mask, "reply.reasoning": reasoning, "env.size": size}
    dialogue = dialogue_for(model_name, settings | {"reply.max_tokens": 20})
    grammar, vocabulary, rng = dialogue.grammar, dialogue.vocabulary, np.random.default_rng(0)
    allowed, advance, outcome = map(jax.jit, (grammar.allowed, grammar.advance, grammar.outcome))
    # Left to chance, no walk would open a tag before it had to.
    weights = np.array([50.0 if set(s) & set(b"<>(") else 1.0 for s in vocabulary.spellings])
    for walk in range(60):
        reflection, cells = walk % 4 == 0, rng.choice(size * size, 2)
        legal = np.isin(np.arange(size * size + 1), cells)
        state, tokens = grammar.start(reflection), []
        while outcome(state) == RUNNING:
            odds = weights * np.asarray(allowed(state, legal, 20 - len(tokens)))
            tokens.append(int(rng.choice(len(odds), p=odds / odds.sum())))
            state = advance(state, tokens[-1])
        text = vocabulary.decode(tokens)
        assert len(tokens) <= 20 and not set(tokens) & vocabulary.control
        assert reasoning or text.startswith("<remark>" if reflection else "<action>")
        if reflection:
            assert plain.inside("remark", text) is not None
        else:
            cell = plain.parse_action(text)
            assert cell != plain.INVALID
            assert mask == "grammar" or cell in [(c // size + 1, c % size + 1) for c in cells]


def test_the_mask_lets_every_legal_action_through_after_the_longest_reasoning(model_name):
    dialogue = dialogue_for(model_name, {"env.size": 10, "reply.max_tokens": 30})
    grammar, encode = dialogue.grammar, dialogue.vocabulary.encode
    allowed, legal = jax.jit(grammar.allowed), np.arange(101) < 100
    state, left, (word,) = grammar.start(False), 30, encode(" the")
    while allowed(state, legal, left)[word]:
        left -= 1
    assert left < 20
    for cell in range(100):
        assert allowed(state, np.arange(101) == cell, left).any()


def scripted_trials(name, overrides, count=6):
    """Plays scripted replies on the device and in Python. Yields each prompt from both sides."""
    config = english_config(name, FREE | overrides)
    dialogue, rng = only_env(assemble(config)).dialogue, random.Random(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = jax.jit(functools.partial(progress.prompt, dialogue))
    reset = jax.jit(dialogue.text.game.reset)

    @jax.jit
    def advance(now, tokens, length):
        reply = read(dialogue.grammar, tokens, length, now.reflection)
        return progress.advance(dialogue, now, *reply)[0]

    def fits(message):
        return len(tokenizer.encode(plain.chat(tokenizer, message))) <= config.prompt.max_tokens

    prompts, now = [], None

    def reply_to(step):
        nonlocal now
        ids, dropped = jax.device_get(prompt(now))
        text = plain.chat(tokenizer, step.message)
        prompts.append((ids.tokens[: ids.length].tolist(), int(dropped), text))
        reply = mangled_remark(rng) if step.reflection else mangled_action(rng)
        if not step.reflection and rng.random() < 0.5:
            reply = f"<action>{rng.choice(sorted(step.board.cells))}</action>"
        tokens = plain.random_split(reply, dialogue.vocabulary, rng)
        now = advance(now, padded(tokens), len(tokens))
        return reply

    for seed in range(count):
        start = reset(jax.random.key(seed))
        now = progress.begin(dialogue, start)
        plain.play(config, dialogue.text.wording, plain.Board.of(start), reply_to, fits)
        assert now.done
    return tokenizer, prompts


@pytest.mark.parametrize(
    ("memory", "windows"),
    [
        ("both", (2, 2, None)),
        ("trajectories", (1, 0, None)),
        ("reflections", (9, 1, 1)),
        ("note", (1, 1, 1)),
        ("none", (2, 1, 0)),
    ],
)
def test_prompts_equal_the_plain_builders(model_name, memory, windows):
    keys = ("prompt.history_window", "prompt.memory_window", "prompt.reflect_window")
    overrides = dict(zip(keys, windows, strict=True)) | {"trial.memory": memory}
    if memory == "note":  # On so small a board, random clicks win too.
        overrides |= {"trial.schedule": "all_attempts", "trial.attempts": 6}
        overrides |= {"env.size": 3, "env.mines": 1}
    tokenizer, prompts = scripted_trials(model_name, overrides)
    for ids, dropped, text in prompts:
        assert tokenizer.decode(ids) == text and not dropped
        if (
            "Your remark after" not in text and "Your note:" not in text
        ):  # A remark keeps the ids that were sampled.
            assert ids == tokenizer.encode(text)
    everything = "".join(text for _, _, text in prompts)
    assert ("Your remark after attempt 2" in everything) == (memory in ("both", "reflections"))
    assert ("Attempt 2:" in everything) == (memory in ("both", "trajectories"))
    assert ("Attempt 2 failed." in everything) == (memory != "none")
    assert ("Your note:" in everything) == ("was won." in everything) == (memory == "note")


@pytest.mark.parametrize("spare", [0, 70])
def test_a_long_history_loses_its_oldest_items_and_nothing_else(small_folder, spare):
    overrides = {"trial.memory": "trajectories", "trial.turns": 5, "prompt.history_window": 3}
    with pytest.raises(LamerError, match=r"prompt.max_tokens is 50, .* need \d+ tokens") as error:
        dialogue_for(small_folder, overrides | {"prompt.max_tokens": 50})
    limit = int(str(error.value).split("need ")[1].split()[0]) + spare
    tokenizer, prompts = scripted_trials(small_folder, overrides | {"prompt.max_tokens": limit})
    assert [tokenizer.decode(ids) for ids, _, _ in prompts] == [text for _, _, text in prompts]
    assert sum(dropped > 0 for _, dropped, _ in prompts) > 10


def test_a_reply_limit_too_short_for_the_tags_is_refused(small_folder):
    for key in ("reply.max_tokens", "reply.reflection_tokens"):
        with pytest.raises(LamerError, match=f"{key} is 3"):
            dialogue_for(small_folder, {key: 3})


def test_a_system_message_is_put_as_the_template_puts_it_and_stays_text(model_name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    with ByHand(english_config(model_name, {"prompt.system": "Be bold.\n"}), 1) as game:
        words = game._dialogue.vocabulary
        assert game.prompt.startswith(words.decode(words.before))
    chat = [{"role": "system", "content": "Be bold."}, {"role": "user", "content": "Go"}]
    text = tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert [*words.before, *words.encode("Go"), *words.after] == tokenizer.encode(text)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert words.with_system("<|im_end|>").before.count(end) == words.before.count(end) == 1


def test_a_served_reply_that_was_cut_gets_no_end_token(small_folder):
    stepper = Stepper(dialogue_for(small_folder, FREE))
    decode = stepper.dialogue.vocabulary.decode
    assert decode(stepper.encode("So far", False)) == "So far<|im_end|>"
    assert decode(stepper.encode("So far", False, was_cut=True)) == "So far"
    assert decode(stepper.encode("", False, was_cut=True)) == "<|im_end|>"
