"""Running work in a child process, so that a crash ends only that piece of work.

A compiler that aborts, a null kernel in a vendor library and a memory fault on ROCm all end the process, with no
exception to catch. A `Worker` turns that into one. Calls and results are pickled over the child's standard streams.
"""

import contextlib
import faulthandler
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, Self, TypeVar

T = TypeVar("T")

_KEPT_LINES = 40  # of what a child printed during its last call
_EXIT_SECONDS = 30  # for which a child may tidy up
# Standard output is set aside for replies before anything is imported, since any library may print.
_CHILD = f"""
import os, sys
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve(sys.stdin.buffer, replies)
"""


class Died(Exception):
    """A worker's process ended before its call returned."""

    def __init__(self, how: str, output: str) -> None:
        super().__init__(f"the process {how}")
        self.how = how  # such as "was killed by SIGSEGV"
        self.output = output  # the end of what it printed

    def record(self, during: str) -> dict[str, str]:
        """As reports list it."""
        return {"during": during, "how": self.how, "output": self.output}


def describe_exit(status: int) -> str:
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"
    if status >= 0xC0000000:  # Windows gives the code of the exception, such as 0xC0000005 for an access violation
        return f"was ended by exception 0x{status:08X}"
    return f"exited with status {status}"


class Runner:
    """Makes calls in this process. It stands in for a `Worker` where no isolation is wanted."""

    def call(self, function: Callable[..., T], *arguments: Any, emit: Callable[[Any], None] | None = None) -> T:
        """`function(*arguments)`. An `emit` is passed on by that name, for results that come before the last."""
        return function(*arguments, emit=emit) if emit else function(*arguments)

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


IN_PROCESS = Runner()


class Worker(Runner):
    """Makes calls in a child process, which lasts until it dies or is closed. The next call then starts another.

    A call that raises ends the child too, since the device may be lost. Either way the caller gets `Died`.
    """

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._variables = dict(variables or {})  # of the environment, over this process's own
        self._process: subprocess.Popen[bytes] | None = None
        self._files = contextlib.ExitStack()

    def _start(self) -> subprocess.Popen[bytes]:
        folder = self._files.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        log = Path(folder, "output")
        command = [sys.executable, "-u", "-c", _CHILD, *map(os.fspath, sys.path)]
        with log.open("wb") as output:
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=output, env=os.environ | self._variables
            )
        self._output = self._files.enter_context(log.open(encoding="utf-8", errors="replace"))
        return process

    def _relay_output(self) -> str:
        text = self._output.read()
        sys.stderr.write(text)
        return text

    def _end(self, patience: float) -> int:
        """Let the child exit, or kill it after `patience` seconds. Return its status."""
        process, self._process = self._process, None
        assert process is not None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=patience)  # closing its input tells it to exit
        finally:
            process.kill()
        return process.wait()

    def call(self, function: Callable[..., T], *arguments: Any, emit: Callable[[Any], None] | None = None) -> T:
        request = pickle.dumps((function, arguments, emit is not None))
        process = self._process = self._process or self._start()
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            with contextlib.suppress(OSError):  # if it has died already, the reply is missing too
                process.stdin.write(request)
                process.stdin.flush()
            while reply := _receive(process.stdout):
                is_result, value = reply
                if is_result:
                    self._relay_output()
                    result: T = value
                    return result
                assert emit is not None
                emit(value)
        except BaseException:  # such as Ctrl-C. The child is in the middle of the call.
            self._end(patience=0)
            self.close()
            raise
        status = self._end(_EXIT_SECONDS)
        output = self._relay_output()
        self.close()
        raise Died(describe_exit(status), _last_words(output))

    def close(self) -> None:
        if self._process is not None:
            self._end(_EXIT_SECONDS)
            self._relay_output()
        self._files.close()


def _last_words(output: str) -> str:
    """The lines before the fault handler's dump, if there is one, and the first of that: the innermost calls."""
    lines = [line[:500] for line in output.splitlines() if line.strip() and not line.startswith("Extension modules")]
    dumps = (index for index, line in enumerate(lines) if line.startswith(("Fatal Python error", "Windows fatal")))
    dump = max(dumps, default=len(lines))
    return "\n".join(lines[max(0, dump - _KEPT_LINES) : dump + _KEPT_LINES])


def _receive(stream: IO[bytes]) -> Any:
    """The next message, or None if the other process has gone."""
    try:
        return pickle.load(stream)
    except (EOFError, pickle.UnpicklingError):
        return None


def _send(stream: IO[bytes], is_result: bool, value: Any) -> None:
    stream.write(pickle.dumps((is_result, value)))
    stream.flush()


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """The child's side."""
    faulthandler.enable()
    while request := _receive(requests):
        function, arguments, emits = request
        emit = functools.partial(_send, replies, False) if emits else None
        _send(replies, True, IN_PROCESS.call(function, *arguments, emit=emit))
