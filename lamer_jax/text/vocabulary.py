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
    """A model's tokens, encoder and chat template.

    `spellings` has the bytes of one token for each row of the embedding.
    """

    spellings: tuple[bytes, ...]  # empty where a row has no token; those are never sampled
    control: frozenset[int]  # chat markers and the like: never part of a remark
    end: frozenset[int]
    encode: Callable[[str], list[int]]  # takes everything as plain text
    before: tuple[int, ...] = ()  # the chat template, before and after one user message
    after: tuple[int, ...] = ()
    # The template's ids before a system message, between that and the user's, and after both.
    around_system: Callable[[], tuple[list[int], ...]] = lambda: ([], [], [])
    thought_end: int | None = None  # if `after` opens a block of thinking: the token that closes it
    tokenizer: Any = None  # the `transformers` tokenizer, if the vocabulary was read from one

    @property
    def thought_start(self) -> str:
        """The end of the prompt, from the tag that opens a block of thinking, or else ""."""
        if self.thought_end is None:
            return ""
        end = self.decode(self.after)
        return end[end.rfind("<") :] if "<" in end else ""

    def with_system(self, message: str | None) -> "Vocabulary":
        """Returns the vocabulary with a system message in its template, if there is a `message`."""
        if message is None:
            return self
        first, between, after = self.around_system()
        before = *first, *self.encode(message.strip()), *between
        return dataclasses.replace(self, before=before, after=tuple(after))

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`, with U+FFFD in place of invalid UTF-8."""
        return b"".join(self.spellings[i] for i in ids).decode(errors="replace")


def symbolic(words: Iterable[str]) -> Vocabulary:
    """Returns a vocabulary with one token for each distinct word, for a model from scratch."""
    ids = {word: i for i, word in enumerate(sorted(set(words) - {""}))}
    pattern = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))))

    def encode(text: str) -> list[int]:
        pieces = [text] if text in ids else pattern.findall(text)
        if "".join(pieces) != text:
            raise ValueError(f"{text!r} cannot be spelled with this vocabulary")
        return [ids[word] for word in pieces]

    return Vocabulary(tuple(word.encode() for word in ids), frozenset(), frozenset(), encode)


def bytes_and_words(words: Iterable[str]) -> Vocabulary:
    """Returns a vocabulary that spells any text: a token for each byte, and one for each word."""
    single_bytes = [bytes([byte]) for byte in range(256)]
    encoded_words = [word.encode() for word in words if word]
    spellings = dict.fromkeys(single_bytes + encoded_words)
    ids = {spelling: i for i, spelling in enumerate(spellings)}
    longer = sorted((spelling for spelling in ids if len(spelling) > 1), key=len, reverse=True)
    pattern = re.compile(b"|".join([*map(re.escape, longer), b"."]), re.DOTALL)

    def encode(text: str) -> list[int]:
        return [ids[spelling] for spelling in pattern.findall(text.encode())]

    return Vocabulary(tuple(ids), frozenset(), frozenset(), encode)


def symbol_tokenizer(vocabulary: Vocabulary) -> Any:
    """Returns a `symbolic` vocabulary as a tokenizer of the library `tokenizers`."""
    import tokenizers

    words = [spelling.decode() for spelling in vocabulary.spellings]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)})
    )
    tokenizer.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in words])
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return tokenizer


def pretrained(
    folder: Path, rows: int, end_tokens: Iterable[int], thinking: bool = False
) -> Vocabulary:
    """Reads a byte-level BPE tokenizer, for a model whose embedding has `rows` rows."""
    tokenizer = _load_tokenizer(folder)
    ids = tokenizer.get_vocab()
    added = tokenizer.added_tokens_decoder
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
            f"The tokenizer in {folder} adds a prefix to every text, so a prompt cannot be "
            "tokenized piece by piece. Use a model such as Qwen2, Qwen3, Llama 3 or SmolLM2."
        )

    def around_system() -> tuple[list[int], ...]:
        texts = _chat_template(tokenizer, folder, thinking, "system", "user")
        return tuple(map(with_markers, texts))

    closing = ids.get(_closing_tag(template[-1])) if thinking else None
    if thinking and (closing not in control or closing in after):
        raise LamerError(
            f"The model in {folder} cannot think: it has no token that ends a block of thinking, "
            "or its chat template always closes that block. Remove model.thinking, or use Qwen3."
        )
    return Vocabulary(
        spellings=tuple(spellings),
        control=control,
        end=end,
        encode=encode,
        before=before,
        after=after,
        around_system=around_system,
        thought_end=closing,
        tokenizer=tokenizer,
    )


def _is_marker(token: Any, template: str) -> bool:
    """Returns whether an added token is a marker of the chat, and not ordinary text.

    Qwen's `<think>` and `<tool_response>` are markers, though it does not call them special.
    Ordinary text is a word, a run of spaces, or one of the replies' own tags.
    """
    text = token.content.strip()
    if re.fullmatch("</?(action|remark)>", text):
        return False
    bracketed = re.fullmatch(r"<.+>|\[.+\]", text, re.DOTALL)
    return bool(token.special or bracketed or (text and text in template.split()))


def _plain_encoder(tokenizer: Any, control: frozenset[int]) -> Callable[[str], list[int]]:
    """Returns an encoder that spells out the `control` tokens as plain text.

    The library can do so for special tokens, so a copy of the tokenizer marks exactly these as
    special.
    """
    import tokenizers

    description = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in description["added_tokens"]:
        token["special"] = token["id"] in control
    description |= {"truncation": None, "padding": None}
    plain = tokenizers.Tokenizer.from_str(json.dumps(description))
    plain.encode_special_tokens = True
    return lambda text: plain.encode(text, add_special_tokens=False).ids


def _load_tokenizer(folder: Path) -> Any:
    """Returns the tokenizer in `folder`, or raises LamerError if it is not a byte-level BPE."""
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
    """Returns the template's texts before, between and after one message of each role.

    With `thinking`, the last text opens a block of thinking.
    """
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
        fix = (
            "Remove prompt.system"
            if "system" in roles
            else ("Download or copy the model's files again")
        )
        raise LamerError(
            f"The chat template in {folder} does not show one {roles[0]} message: "
            f"{first_line(error)}. {fix}."
        ) from error
    # Some templates open the block whatever they are told. An action that the model only considers
    # there would be played, so the block is closed, as in Qwen3's template.
    closing = _closing_tag(after)
    if closing and not thinking:
        after += f"\n{closing}\n\n"
    if thinking and not closing:
        after += "<think>\n"
    return *before, after


def _closing_tag(prompt: str) -> str:
    """Returns the closing tag for a block of thinking that the end of `prompt` opens, or ""."""
    opened = re.search(r"<([\w:]*(?:think|thought|reason)\w*)>\s*\Z", prompt)
    return f"</{opened[1]}>" if opened else ""


def _byte_alphabet() -> dict[str, int]:
    """Returns the byte that each character of a byte-level BPE token stands for.

    A visible Latin-1 byte is written as itself, and the others as characters from U+0100 on.
    """
    visible = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    hidden = [b for b in range(256) if b not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}
