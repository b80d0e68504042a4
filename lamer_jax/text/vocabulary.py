"""What we need of a tokenizer: each token's bytes, an encoder and the chat template."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lamer_jax.errors import LamerError, first_line

# Llama 3.1's fixed date. Llama 3.2 would put in today's, and change a resumed run.
TEMPLATE_DATE = "26 Jul 2024"


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """One entry of `spellings` for each row of the embedding."""

    spellings: tuple[bytes, ...]  # empty where a row has no token; those are never sampled
    control: frozenset[int]  # chat markers and the like: never part of a remark
    end: frozenset[int]
    encode: Callable[[str], list[int]]  # takes everything as plain text
    before: tuple[int, ...] = ()  # the chat template, before and after one user message
    after: tuple[int, ...] = ()
    # The template's ids before a system message, between that and the user's, and after both.
    around_system: Callable[[], tuple[list[int], ...]] = lambda: ([], [], [])
    thought_end: int | None = None  # if `after` opens a block of thinking: the token that closes it

    @property
    def thought_start(self) -> str:
        """The end of the prompt, from the tag on with which it opens a block of thinking."""
        if self.thought_end is None:
            return ""
        end = self.decode(self.after)
        return end[end.rfind("<") :] if "<" in end else ""

    def with_system(self, message: str | None) -> "Vocabulary":
        if message is None:
            return self
        first, between, after = self.around_system()
        before = *first, *self.encode(message.strip()), *between
        return dataclasses.replace(self, before=before, after=tuple(after))

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.spellings[i] for i in ids).decode(errors="replace")


def symbolic(words: Iterable[str]) -> Vocabulary:
    """A vocabulary for a model trained from scratch: one token for each distinct word."""
    ids = {word: i for i, word in enumerate(sorted(set(words) - {""}))}
    pattern = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))))

    def encode(text: str) -> list[int]:
        found = [text] if text in ids else pattern.findall(text)
        if "".join(found) != text:
            raise ValueError(f"{text!r} cannot be spelled with this vocabulary")
        return [ids[word] for word in found]

    return Vocabulary(tuple(word.encode() for word in ids), frozenset(), frozenset(), encode)


def pretrained(
    folder: Path, rows: int, end_tokens: Iterable[int], thinking: bool = False
) -> Vocabulary:
    """Reads a byte-level BPE tokenizer, for a model whose embedding has `rows` rows."""
    tokenizer = _load_tokenizer(folder)
    ids, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    if max(ids.values()) >= rows:
        raise LamerError(
            f"The tokenizer in {folder} has {max(ids.values()) + 1} tokens, but the model only "
            f"{rows}. Take the tokenizer and the weights from the same model."
        )
    alphabet = _byte_alphabet()
    spellings = [b""] * rows
    for token, i in ids.items():
        spellings[i] = token.encode() if i in added else bytes(alphabet[c] for c in token)
    template = _chat_template(tokenizer, folder, thinking, "user")
    with_markers = functools.partial(tokenizer.encode, add_special_tokens=False)
    before, after = (tuple(with_markers(text)) for text in template)
    end = frozenset({*end_tokens, tokenizer.eos_token_id} & set(ids.values()))
    control = frozenset(
        i for i, token in added.items() if i in end or _is_marker(token, "".join(template))
    )
    encode = _plain_encoder(tokenizer, control)
    if b"".join(spellings[i] for i in encode("a")) != b"a":
        raise LamerError(
            f"The tokenizer in {folder} puts something before a text, so that texts cannot be "
            "tokenized in pieces. Use a model such as Qwen2, Qwen3, Llama 3 or SmolLM2."
        )

    def around_system() -> tuple[list[int], ...]:
        texts = _chat_template(tokenizer, folder, thinking, "system", "user")
        return tuple(map(with_markers, texts))

    closing = ids.get(_closing_tag(template[-1])) if thinking else None
    if thinking and (closing not in control or closing in after):
        raise LamerError(
            f"The model in {folder} cannot think: it has no token that ends a block of thinking, "
            "or its chat template always closes that. Remove model.thinking, or use Qwen3."
        )
    return Vocabulary(tuple(spellings), control, end, encode, before, after, around_system, closing)


def _is_marker(token: Any, template: str) -> bool:
    """Qwen's `<think>` and `<tool_response>` are markers, though it does not call them special.

    Other added tokens are ordinary text: a word, a run of spaces, or one of the replies' own tags.
    """
    text = token.content.strip()
    if re.fullmatch("</?(action|remark)>", text):
        return False
    bracketed = re.fullmatch(r"<.+>|\[.+\]", text, re.DOTALL)
    return bool(token.special or bracketed or (text and text in template.split()))


def _plain_encoder(tokenizer: Any, control: frozenset[int]) -> Callable[[str], list[int]]:
    """One that spells out the `control` tokens. The library does so for those that are special."""
    import tokenizers

    description = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in description["added_tokens"]:
        token["special"] = token["id"] in control
    description |= {"truncation": None, "padding": None}
    plain = tokenizers.Tokenizer.from_str(json.dumps(description))
    plain.encode_special_tokens = True
    return lambda text: plain.encode(text, add_special_tokens=False).ids


def _load_tokenizer(folder: Path) -> Any:
    import transformers

    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
        raise LamerError(f"{folder} has no tokenizer.json. Copy the model's tokenizer files there.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        decoder = json.loads(tokenizer.backend_tokenizer.to_str())["decoder"] or {}
    except Exception as error:  # The library raises many kinds.
        raise LamerError(
            f"Cannot read the tokenizer in {folder}: {first_line(error)}. "
            "Download or copy its files again."
        ) from error
    if decoder.get("type") != "ByteLevel":
        raise LamerError(
            f"The tokenizer in {folder} is not a byte-level BPE, the only kind supported. "
            "Use a model such as Qwen2, Qwen3, Llama 3 or SmolLM2."
        )
    return tokenizer


def _chat_template(tokenizer: Any, folder: Path, thinking: bool, *roles: str) -> tuple[str, ...]:
    """The texts around one message of each role. With `thinking` the last one opens its block."""
    marker = "\N{OBJECT REPLACEMENT CHARACTER}"
    if not tokenizer.chat_template:
        raise LamerError(
            f"The tokenizer in {folder} has no chat template. "
            "Use the instruction-tuned version of the model."
        )
    try:
        *before, after = tokenizer.apply_chat_template(
            [{"role": role, "content": marker} for role in roles],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=thinking,
            date_string=TEMPLATE_DATE,
        ).split(marker)
        if len(before) != len(roles):
            raise ValueError(f"it shows {len(before)} message(s)")
    except Exception as error:  # A template can raise anything.
        mend = "Remove prompt.system" if "system" in roles else "Download or copy it again"
        raise LamerError(
            f"The chat template in {folder} does not show one {roles[0]} message: "
            f"{first_line(error)}. {mend}."
        ) from error
    # Some templates open the block whatever they are told. An action that was only weighed in it
    # would be played, so it is closed, as Qwen3's template does it.
    if (closing := _closing_tag(after)) and not thinking:
        after += f"\n{closing}\n\n"
    if thinking and not closing:
        after += "<think>\n"
    return *before, after


def _closing_tag(prompt: str) -> str:
    """Of the block of thinking that the prompt ends by opening, if it does."""
    opened = re.search(r"<([\w:]*(?:think|thought|reason)\w*)>\s*\Z", prompt)
    return f"</{opened[1]}>" if opened else ""


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 on."""
    visible = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    hidden = [b for b in range(256) if b not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}
