"""Runs a user's command as if we were not there: the same terminal, signals and exit code."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
STOPPING = (*FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP)
PASSED_ON = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)


class Child:
    """Inside the `with` block signals go to the command, so that we live to report how it ended.

    The command stays in our process group, and so dies with us when a scheduler kills the group.
    `process` is None if it could not start, and `wait` then gives a shell's 126 or 127.
    """

    def __init__(self, command: Sequence[str], **popen_options: Any) -> None:
        self.command, self._options = command, popen_options
        self.process: subprocess.Popen[bytes] | None = None
        self.stopped_by: signal.Signals | None = None
        self._start_error: OSError | None = None

    def __enter__(self) -> Self:
        # A signal that our caller ignores, as nohup does, stays ignored for the command.
        heeded = [number for number in PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
        self._handlers = {number: signal.signal(number, self._pass_on) for number in heeded}
        try:
            self.process = subprocess.Popen(self.command, close_fds=False, **self._options)
        except OSError as error:
            self._start_error = error
        if self.process and self.stopped_by:
            self.process.send_signal(self.stopped_by)
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def wait(self, seconds: float | None = None) -> int | None:
        """The exit code as a shell gives it, or None if the command still runs after `seconds`."""
        if self.process is None:
            return 127 if isinstance(self._start_error, FileNotFoundError) else 126
        with suppress(subprocess.TimeoutExpired):
            code = self.process.wait(seconds)
            return code if code >= 0 else 128 - code
        return None

    @property
    def ending(self) -> str:
        """How the command ended, as a sentence."""
        name = os.path.basename(self.command[0])
        if self.process is None:
            return f"{name} could not be started: {self._start_error and self._start_error.strerror}."
        code = self.process.wait()
        if code < 0:
            return f"{name} was killed by signal {-code} ({signal.strsignal(-code)})."
        return f"{name} exited with code {code}{f' after {self.stopped_by.name}' if self.stopped_by else ''}."

    def _pass_on(self, number: int, _: object) -> None:
        if number in STOPPING:
            self.stopped_by = signal.Signals(number)
        # The terminal has sent Ctrl-C to the command too, and a second one would cut its clean-up short.
        if self.process and not (number in FROM_KEYBOARD and _is_in_foreground()):
            self.process.send_signal(number)


def _is_in_foreground() -> bool:
    for stream in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(stream) == os.getpgrp()
    return False
