"""Language models."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypedDict, Unpack

from ._native import Device, Language

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""A text, a list of messages, or token ids."""


class Settings(TypedDict, total=False):
    """How to generate. What is left out is as the model's makers say, and the seed is new each time."""

    max_tokens: int
    context: int
    stop: str | Sequence[str]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    seed: int


@dataclass(frozen=True)
class Completion:
    """A whole answer. Its tokens include an end token, and `finish_reason` is `stop` or `length`."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str


@dataclass(frozen=True)
class _Chat:
    variables: str


class LanguageModel:
    """A GGUF file, a model folder or a name on the hub. Threads can share one.

    A text goes through the chat template as a user's message, unless `raw` is set or the model has no template.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        device: Device | str = "auto",
        precision: str | None = None,
        quant: str | None = None,
        offline: bool = False,
    ) -> None:
        self._model = Language(model, device, precision, quant, offline)

    @property
    def device(self) -> Device:
        """Where it runs."""
        return self._model.device()

    def generate(self, prompt: Prompt, *, raw: bool = False, **settings: Unpack[Settings]) -> Completion:
        """Answers one prompt."""
        return self.generate_batch([prompt], raw=raw, **settings)[0]

    def generate_batch(
        self, prompts: Sequence[Prompt], *, raw: bool = False, batch: int = 32, **settings: Unpack[Settings]
    ) -> list[Completion]:
        """Answers prompts side by side, `batch` at a time."""
        if isinstance(prompts, str):
            raise TypeError("expected a list of prompts, not one string")
        generation = self._model.start([self._given(prompt, raw) for prompt in prompts], batch, dict(settings))
        steps = iter(generation.step, None)
        done = {index: Completion(*whole) for step in steps for index, _, whole in step if whole}
        return [done[index] for index in range(len(prompts))]

    def stream(self, prompt: Prompt, *, raw: bool = False, **settings: Unpack[Settings]) -> Iterator[str]:
        """The answer's text as it comes, in whole characters. Nothing is computed ahead of the reader."""
        generation = self._model.start([self._given(prompt, raw)], 1, dict(settings))
        return (text for step in iter(generation.step, None) for _, text, _ in step if text)

    def score(self, text: Prompt) -> list[float]:
        """The log-probability of each token but the first, given those before it. A text is taken raw."""
        return self._model.score(self._given(text, raw=True))

    def encode(self, prompt: Prompt, *, raw: bool = False) -> list[int]:
        """The tokens that `generate` would start from."""
        return self._model.encode(self._given(prompt, raw))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of tokens, without special ones."""
        return self._model.decode(ids)

    def _given(self, prompt: Prompt, raw: bool) -> object:
        if isinstance(prompt, str):
            if raw or not self._model.has_template():
                return prompt
            prompt = [{"role": "user", "content": prompt}]
        if any(isinstance(item, Mapping) for item in prompt):
            return _Chat(json.dumps({"messages": list(prompt)}))
        return prompt
