"""The generation options of `packtrain inference`."""

from typing import Annotated

from pydantic import Field, field_validator

from packtrain.config.schema.base import BaseConfig, Integer, NonEmptyStr, NonNegativeFloat, Number, PositiveInt


class SamplingParams(BaseConfig):
    system: str | None = None
    """Add this system prompt to prompts that have none."""
    temperature: NonNegativeFloat = 0
    """Sample at this temperature. A value of 0 selects greedy decoding."""
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1
    """Sample from the most likely tokens whose cumulative probability reaches this value."""
    top_k: Annotated[Integer, Field(ge=0)] = 0
    """Sample from this many of the most likely tokens. A value of 0 disables the limit."""
    min_p: Annotated[Number, Field(ge=0, le=1)] = 0
    """Exclude tokens whose probability is below this fraction of the highest probability."""
    stop: tuple[NonEmptyStr, ...] = ()
    """End a completion at any of these strings, which are not included in its text."""
    samples: PositiveInt = 1
    """Generate this many completions for each prompt."""
    max_new_tokens: PositiveInt = 512
    """Generate at most this many tokens per completion."""
    max_input_tokens: PositiveInt | None = None
    """A prompt may have at most this many tokens. The default is the model's context length minus one."""
    parallel: PositiveInt = 8
    """Generate up to this many completions in one batch."""

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_stop_string(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value
