"""A model behind an OpenAI-compatible server, as a policy."""

import os
from collections.abc import Mapping
from typing import Any

from lamer_jax import console
from lamer_jax.errors import LamerError
from lamer_jax.evaluation.policy import Question


class Endpoint:
    """The `policy` of `evaluate` that asks `model` at `url`, such as http://localhost:8000/v1.

    `request` adds fields to each request, or with None removes them. The key is `OPENAI_API_KEY`.
    """

    def __init__(
        self,
        url: str,
        model: str,
        request: Mapping[str, Any] | None = None,
        timeout: float = 600,
        retries: int = 4,
    ) -> None:
        try:
            import openai
        except ImportError:
            raise LamerError("An endpoint needs the extra `openai`: pip install openai.") from None
        if not url.startswith(("http://", "https://")):
            raise LamerError(f"{url} is no endpoint. Give a URL like http://localhost:8000/v1.")
        self.model, self.request = model, dict(request or {})
        self._key = os.environ.get("OPENAI_API_KEY") or "no-key-is-set"
        self._client = openai.OpenAI(
            base_url=url, api_key=self._key, timeout=timeout, max_retries=retries
        )
        self._compared = False

    def ask(self, question: Question) -> str:
        """The server's reply. An evaluation calls this."""
        sampling, thinking = question.sampling, question.thinking
        fields = {
            "max_tokens": question.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p if sampling.temperature else None,
            "top_k": sampling.top_k if sampling.temperature else None,
            "chat_template_kwargs": None if thinking is None else {"enable_thinking": thinking},
        } | self.request
        try:
            response = self._client.chat.completions.create(
                model=self.model,
                messages=question.messages,  # type: ignore[arg-type]
                extra_body={name: value for name, value in fields.items() if value is not None},
            )
            message = response.choices[0].message
        except Exception as error:  # A server may quote the key.
            raise RuntimeError(str(error).replace(self._key, "***")) from None
        self._compare(getattr(response.usage, "prompt_tokens", None), question)
        thought = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
        return (f"{thought}</think>" if thought else "") + (message.content or "")

    def _compare(self, tokens: int | None, question: Question) -> None:
        """We open a block of thinking in the prompt, and a server leaves that to the model."""
        if tokens and not self._compared:
            self._compared = True
            if not 0 <= question.prompt_tokens - tokens <= 2 * bool(question.thinking):
                console.say(
                    f"The server counts {tokens} tokens in a prompt that has "
                    f"{question.prompt_tokens} for model.name. So it has another tokenizer or chat "
                    "template, which is a fault if it is meant to serve that model."
                )
