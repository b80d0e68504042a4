"""`model.thinking`: a block that is sampled and trained, and never read as the answer."""

import shutil

import jax
import numpy as np
import pytest
import tokenizers
import transformers

from lamer_jax import LamerError
from lamer_jax.algorithm.build import assemble
from lamer_jax.rollout.stepwise import Stepper, Trial
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    first_update,
    only_env,
)
from tests.helpers.small_model import TEMPLATE, english_config

THINKING = {"model.thinking": True, "reply.thinking_tokens": 30, "reply.reasoning": False}
TEXT = {"env.entry": "tests.helpers.text_envs:Counter"}
ALWAYS = TEMPLATE.replace(" enable_thinking is false %}<think>\n\n</think>\n", " 1 %}<think>")


@pytest.fixture
def thinker(small_folder, tmp_path):
    folder = shutil.copytree(small_folder, tmp_path / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("template", [TEMPLATE, ALWAYS], ids=["switched", "always"])
def test_the_prompt_opens_one_block(thinker, template):
    (thinker / "chat_template.jinja").write_text(template)
    words = only_env(assemble(english_config(thinker, THINKING))).dialogue.vocabulary
    assert words.decode(words.after) == "<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert words.decode([words.thought_end]) == "</think>"


def test_what_cannot_think_is_refused(small_folder):
    with pytest.raises(LamerError, match="cannot think"):
        assemble(english_config(small_folder, THINKING))
    with pytest.raises(LamerError, match="leaves room"):
        english_config(small_folder, THINKING | {"reply.force_tags": True})


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"reply.mask": "none"}, {}, pytest.param(TEXT, marks=pytest.mark.ci)],
    ids=["free", "masked", "text"],
)
def test_thinking_ends_in_its_budget_and_is_trained(thinker, settings):
    more = {} if settings == TEXT else {"train.trials_per_task": 6}  # so that some close by chance
    algorithm = assemble(english_config(thinker, THINKING | settings | more))
    words, model = only_env(algorithm).dialogue.vocabulary, first_params(algorithm)
    trials = jax.device_get(batch_at(algorithm, model, 1))
    closed_at = []
    for at in map(tuple, np.argwhere(trials.live)):
        cut, length = trials.prompt_length[at], trials.reply_length[at]
        prompt, reply = trials.tokens[at][:cut], trials.tokens[at][cut : cut + length].tolist()
        assert words.thought_end not in prompt and words.decode(prompt).count("<think>") == 1
        if words.thought_end in reply:
            closed_at.append(reply.index(words.thought_end))
            forced = trials.log_probs[at][closed_at[-1]] == 0
            assert forced == (closed_at[-1] == 30) and (trials.log_probs[at][0] < 0)
        else:
            assert settings.get("reply.mask") == "none" and reply[-1] in words.end
        if settings.get("reply.mask") != "none":
            answer = words.decode(reply[closed_at[-1] + 1 :])
            assert trials.valid[at] and answer.startswith(("<action>", "<remark>"))
    assert max(closed_at) == 30 and (min(closed_at) < 30 or settings == TEXT)
    _, metrics = first_update(algorithm, model, trials)
    assert metrics["logprob_gap"] < 1e-5 and metrics["update_tokens"] > trials.reply_length.sum()
    algorithm.close()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, TEXT], ids=["game", "text"])
def test_tags_in_the_thinking_are_neither_played_nor_remembered(thinker, settings):
    settings = settings | {"trial.turns": 1, "reply.thinking_tokens": 60, "reply.mask": "none"}
    algorithm = assemble(english_config(thinker, THINKING | settings))  # It owns the workers.
    dialogue = only_env(algorithm).dialogue
    key = dialogue.task_keys(jax.random.key(0), np.arange(1))[0]
    trial = Trial(stepper := Stepper(dialogue), dialogue.open_one(key, "test"))
    weighed, played = ("bb", "a") if "env.entry" in settings else ("(1, 1)", "(9, 9)")
    for reply in (
        f"<action>{weighed}</action></think>\n<action>{played}</action>",
        "<remark>secret</remark> <remark>secret</think><remark>open</remark>",
        f"<action>{played}</action>",  # It never stops thinking.
    ):
        shown = dialogue.vocabulary.decode(trial.prompt)
        trial.reply(stepper.encode(reply, bool(trial.now.reflection)))
        trial.advance(trial.serve())
    assert "attempt 1:\nopen\n" in shown and "secret" not in shown
    assert f"Turn 1: {'a' if 'env.entry' in settings else 'a cell off the board'}\n" in shown
    assert [step.valid for step in trial.steps] == [True, True, False]
    dialogue.close()


@pytest.mark.slow
def test_the_opening_is_the_templates_own_and_then_the_tag(thinker):
    words = only_env(
        assemble(english_config(thinker, THINKING | {"prompt.system": "Hi"}))
    ).dialogue.vocabulary
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Go"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(thinker)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert [*words.before, *words.encode("Go"), *words.after] == tokenizer.encode(
        text + "<think>\n"
    )
