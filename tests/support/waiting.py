"""Imports no Django, so the benchmarks can use it before they choose their settings."""

import time


def eventually(check, seconds=60, pause=0.05):
    """Returns the first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"{check} stayed false for {seconds} s"
        time.sleep(pause)
    return result
