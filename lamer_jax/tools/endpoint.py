"""A model behind an OpenAI-compatible server, as a policy."""

import os
import re
from collections.abc import Mapping
from typing import Any

from lamer_jax import console
from lamer_jax.config import secrets
from lamer_jax.errors import LamerError
from lamer_jax.evaluation.policy import Question, RequestFailed
from lamer_jax.storage.replies import Answer
from lamer_jax.text.automaton import THINK, THINK_END
from lamer_jax.text.vocabulary import TEMPLATE_DATE

# Our sampler has none of these. A server takes what a request leaves out from the model's
# generation_config.json, so each is turned off.
_NEUTRAL = {
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_CUT = ("length", "max_tokens", "model_length", "repetition")  # values of `finish_reason`
_NO_REPLY = ("abort", "error", "content_filter", "tool_calls", "function_call")


class Endpoint:
    """A model behind an OpenAI-compatible server, which you can pass to `evaluate` as `policy`.

    `url` is the server's address, such as http://localhost:8000/v1, and `model` is the model's name
    on that server. The API key is read from the environment variable `OPENAI_API_KEY`.

    `request` holds fields to add to each request. A field whose value is None is removed from the
    request. `timeout` is in seconds.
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
            raise LamerError(
                f"The endpoint {url} does not start with http:// or https://. Give a URL such as "
                "http://localhost:8000/v1."
            )
        self.model = model
        self.request = dict(request or {})
        secrets.refuse(self.request, "request")
        if self.request.get("stream") or self.request.get("n") not in (None, 1):
            raise LamerError(
                "Each request must get exactly one whole reply. Remove the fields stream and n "
                "from the request."
            )
        self._key = os.environ.get("OPENAI_API_KEY") or "no-key-is-set"
        self._client = openai.OpenAI(
            base_url=url, api_key=self._key, timeout=timeout, max_retries=retries
        )
        self._unknown: set[str] = set()  # the optional fields that the server has refused
        self._compared = False  # whether the server's count of tokens has been checked

    def ask(self, question: Question) -> Answer:
        """Sends one prompt to the server, and returns its reply. `evaluate` calls this method."""
        response = self._response(question)
        if not getattr(response, "choices", None):
            raise RuntimeError(self._hidden(f"The server sent no reply: {response!r:.300}"))
        choice = response.choices[0]
        if choice.finish_reason in _NO_REPLY or choice.message.tool_calls:
            raise RuntimeError(
                f"The server sent no whole reply: its finish_reason is {choice.finish_reason}"
            )
        self._check_prompt_tokens(getattr(response.usage, "prompt_tokens", None), question)
        was_cut = choice.finish_reason in _CUT
        return Answer(_text(choice, was_cut), was_cut)

    def _response(self, question: Question) -> Any:
        """Sends the request, and returns the server's response.

        If the server refuses an optional field, it has no such setting. The request is then sent
        again without that field, as are all later ones.
        """
        while True:
            fields, optional = self._fields(question)
            try:
                return self._client.chat.completions.create(
                    model=self.model,
                    messages=question.messages,  # type: ignore[arg-type]
                    extra_body=fields,
                )
            except Exception as error:  # The client raises many kinds.
                cause = f"{type(error).__name__}: {error}"
                body = getattr(error, "body", None)
                if body and str(body) not in cause:
                    cause += f": {body}"
                refused = optional & set(re.findall(r"\w+", cause))
                status = getattr(error, "status_code", None)
                if status is None or status in (408, 409, 429) or status >= 500:
                    # The client has already retried errors of these kinds.
                    raise RequestFailed(self._hidden(cause)) from None
                if status not in (400, 422) or not refused:
                    raise RuntimeError(self._hidden(cause)) from None
                self._unknown = self._unknown | refused

    def _fields(self, question: Question) -> tuple[dict[str, Any], set[str]]:
        """Returns a request's fields, and the names of those that the server may lack."""
        sampling = question.sampling
        template = {"date_string": TEMPLATE_DATE}
        needed: dict[str, Any] = {"temperature": sampling.temperature}
        if "max_completion_tokens" not in self.request:
            needed["max_tokens"] = question.max_tokens
        if sampling.temperature:
            needed["top_p"] = sampling.top_p
        if sampling.temperature and sampling.top_k:
            needed["top_k"] = sampling.top_k
        if question.thinking is not None:
            needed["chat_template_kwargs"] = {}
        needed |= self.request
        if isinstance(needed.get("chat_template_kwargs"), Mapping):
            switch = {} if question.thinking is None else {"enable_thinking": question.thinking}
            needed["chat_template_kwargs"] = template | switch | needed["chat_template_kwargs"]
        optional = _NEUTRAL | {"seed": question.seed, "chat_template_kwargs": template}
        names = optional.keys() - needed.keys() - self._unknown
        fields = {name: optional[name] for name in sorted(names)} | needed
        return {name: value for name, value in fields.items() if value is not None}, names

    def _hidden(self, text: str) -> str:
        """Returns the text without the API key, which a server may quote."""
        return text.replace(self._key, "***")

    def _check_prompt_tokens(self, tokens: int | None, question: Question) -> None:
        """Warns if the first prompt that the server counts has another length than ours."""
        if not tokens or self._compared:
            return
        self._compared = True
        # We open a block of thinking in the prompt, and a server leaves that to the model.
        tolerance = 2 if question.thinking else 0
        if not 0 <= question.prompt_tokens - tokens <= tolerance:
            console.say(
                f"The server counts {tokens} tokens in a prompt that has {question.prompt_tokens} "
                "tokens with the tokenizer of model.name. The server therefore uses another "
                "tokenizer or chat template. If it is meant to serve model.name, check how it is "
                "set up."
            )


def _text(choice: Any, was_cut: bool) -> str:
    """Returns all that the model wrote, which a server hands out in several fields."""
    message = choice.message
    text = message.content or message.refusal or ""
    if isinstance(text, list):
        text = "".join(part.get("text") or "" for part in text)
    stop = getattr(choice, "stop_reason", None)
    if isinstance(stop, str) and not text.endswith(stop):  # vLLM leaves out a stop string.
        text += stop
    thought = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    if not thought:
        return text
    if was_cut and not text:  # The model was still thinking.
        return THINK + thought
    return THINK + thought + THINK_END + text
