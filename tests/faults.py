"""Ctrl-C at a chosen moment, forks, and scripts that need a process of their own."""

import contextlib
import dis
import gc
import os
import signal
import subprocess
import sys
import textwrap
import traceback
import warnings

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


class Strike:
    """Inside its block, sends this thread a real signal at the `moment`th point where one can land.

    Python looks for signals on entering a function, and after calling a built-in one. Moments in
    the tests' own code do not count, since that is not written to survive them. With `within`,
    only moments in files whose path has that text count.
    """

    def __init__(self, moment, number=signal.SIGINT, within=""):
        self.remaining, self.number, self.within = moment, number, within
        self.struck_at = None

    def __enter__(self):
        gc.disable()  # Python ignores an exception in a finalizer, whoever's garbage it is.
        sys.setprofile(self._count)
        return self

    def __exit__(self, *exception):
        sys.setprofile(None)
        gc.enable()

    def _count(self, frame, event, _):
        can_land = event == "c_return" or (event == "call" and not _resumes_an_await(frame))
        path = frame.f_code.co_filename
        if can_land and self.within in path and not path.startswith(_TESTS):
            self.remaining -= 1
            if self.remaining == -1:
                self.struck_at = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                signal.raise_signal(self.number)


_TESTS = os.path.dirname(__file__)


def _resumes_an_await(frame):
    """Python does not look for signals there, since raising would drop the awaited coroutine."""
    code, at = frame.f_code.co_code, frame.f_lasti
    return code[at] == dis.opmap["RESUME"] and code[at + 1] & 3 >= 2


def succeeds_in_child(function, seconds=30):
    """Fork, and say whether `function` returns in the child, in time."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads is the point.
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def run_script(source, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *arguments],
        capture_output=True,
        text=True,
        timeout=240,
        env={**os.environ, **environment},
    )
    assert done.returncode == 0, done.stderr
    return done
