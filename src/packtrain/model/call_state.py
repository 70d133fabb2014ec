"""Holds the values of one forward call that module hooks need but do not receive as arguments.

The state belongs to the call and not to the model, so another forward pass can run between a forward pass and its
recomputation under activation checkpointing.
"""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, Token
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class CallState:
    """The defaults describe a call without a pack, during which the hooks change nothing."""

    uses_trie: bool = False
    """Whether the call uses trie attention and not the model's own."""
    segment_lengths: tuple[int, ...] = ()
    """The number of computed tokens in each segment."""
    sample_lengths: tuple[int, ...] = ()
    """The full length of each sample, including trailing tokens that are not computed."""
    node_count: int = 0
    output_indices: Tensor | None = None
    """The only nodes for which the last decoder layer computes an output, or None for all nodes."""


_NO_PACK = CallState()
_current_state = ContextVar("call_state", default=_NO_PACK)


def get_call_state() -> CallState:
    return _current_state.get()


class CallScope:
    """Makes `state` current inside a `with` block. It is reusable, as each backward pass enters it again."""

    def __init__(self, state: CallState) -> None:
        self._state = state
        self._tokens: list[Token[CallState]] = []

    def __enter__(self) -> None:
        self._tokens.append(_current_state.set(self._state))

    def __exit__(self, *exception_info: object) -> None:
        _current_state.reset(self._tokens.pop())


def create_checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the forward and recomputation contexts for the `context_fn` of `torch.utils.checkpoint.checkpoint`."""
    return nullcontext(), CallScope(get_call_state())
