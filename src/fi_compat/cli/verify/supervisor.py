"""Keeps a worker process running, and turns its death into an answer like any other."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from fi_compat.cli.verify.messages import End, Machine, Measure, Step, Task
from fi_compat.errors import UnsupportedError

# The worker must find the packages that this process would, and not those of the current folder.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from fi_compat.cli.verify.worker import serve; serve(int(sys.argv[1]))"
)
_LOG_TAIL_BYTES = 2000
_STARTING_SECONDS = 300


class _Process:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that its compilers can be stopped with it.
            )

    def receive(self, patience: int) -> Machine | Step | Measure | End:
        if not self.pipe.poll(patience):
            return End("timeout", (f"no answer in {patience} s; --timeout allows more",))
        try:
            message: Machine | Step | Measure | End = self.pipe.recv()
        except (EOFError, OSError):
            return End("crash", (self._last_words(),))
        return message

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(10)
        status = self._child.returncode or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        tail = self._log.read().decode(errors="replace")
        lines = [
            line for line in tail.splitlines() if line[:1].strip()
        ]  # Skip a traceback's frames.
        return f"the process ended ({cause})" + "".join(f" after: {line}" for line in lines[-1:])

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        self.pipe.close()
        self._log.close()


class Supervisor:
    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._process: _Process | None = None

    def start(self) -> Machine:
        answer = self._start()
        if isinstance(answer, End):
            self.close()
            raise UnsupportedError(
                f"The process that runs the layers did not start: {answer[1][0]}"
            )
        return answer

    def _start(self) -> Machine | End:
        self._process = _Process()
        answer = self._process.receive(max(self._patience, _STARTING_SECONDS))
        assert isinstance(answer, Machine | End)
        return answer

    def run(self, task: Task) -> Iterator[Step | Measure | End]:
        """Yield the answers to a task, up to its `End`."""
        message: Machine | Step | Measure | End | None = None
        if self._process is None:
            yield Step("starting")
            message = self._start()
        assert self._process is not None
        with contextlib.suppress(OSError):  # If it has died, `receive` says how.
            self._process.pipe.send(task)
        while not isinstance(message, End):
            message = self._process.receive(self._patience)
            if isinstance(message, Step | Measure):
                yield message
        if message.outcome in ("crash", "timeout"):
            self.close()
        yield message

    def close(self) -> None:
        if self._process is not None:
            self._process.stop()
            self._process = None
