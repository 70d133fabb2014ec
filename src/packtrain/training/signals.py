"""Converts signals into stop and save requests, which the run handles where its state is consistent."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Self

from packtrain.errors import Stopped

if TYPE_CHECKING:
    from packtrain.runtime.distributed import DistributedContext

# SIGHUP is sent when the terminal closes or an SSH connection drops.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class SignalHandler:
    """Raises Stopped on a stop signal if the code is interruptible, and otherwise defers it. SIGUSR1 requests a save.

    After the first stop signal, SIGINT goes to the previous handler. SIGTERM does not, because `accelerate launch`
    sends one after every Ctrl-C.
    """

    def __init__(self) -> None:
        self.stop_signal = 0
        self.is_save_requested = False
        self._is_interruptible = True

    @contextmanager
    def install_handlers(self) -> Iterator[Self]:
        """Handle the signals within the context. Outside the main thread, Python allows no handlers."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        # If SIGHUP is ignored, as under nohup, it stays ignored.
        signal_numbers = [
            signal_number
            for signal_number in (*_STOP_SIGNALS, signal.SIGUSR1)
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN
        ]
        self._previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in signal_numbers
            if is_main_thread
        }
        try:
            yield self
        finally:
            for signal_number, handler in self._previous_handlers.items():
                signal.signal(signal_number, handler)

    @contextmanager
    def set_interruptible(self, is_interruptible: bool) -> Iterator[None]:
        """Set whether a stop signal raises Stopped within the context. If so, a deferred signal raises it on entry."""
        was_interruptible = self._is_interruptible
        self._is_interruptible = is_interruptible
        try:
            if is_interruptible and self.stop_signal:
                raise Stopped(self.stop_signal)
            yield
        finally:
            self._is_interruptible = was_interruptible

    def allow_interrupt(self, dist_context: "DistributedContext") -> AbstractContextManager[None]:
        """Raise Stopped if any rank has received a stop signal, or return a context for work that can be aborted.

        Every rank must call this. Only a single process is interrupted inside the context, as ranks must stop together.
        """
        (stop_signal,) = dist_context.all_reduce_max(self.stop_signal)
        if stop_signal:
            raise Stopped(stop_signal)
        return self.set_interruptible(not dist_context.is_distributed)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if signal_number == signal.SIGUSR1:
            self.is_save_requested = True
        elif not self.stop_signal:
            self.stop_signal = signal_number
            signal.signal(signal.SIGINT, self._previous_handlers[signal.SIGINT])
            if self._is_interruptible:
                raise Stopped(signal_number)
