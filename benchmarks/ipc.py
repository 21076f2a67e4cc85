"""Requests to worker processes, as JSON lines, so that a worker can run in any Python environment."""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).parents[1]


class WorkerProcess:
    """Runs `module`, which calls `serve_requests`, with the interpreter `python`."""

    deadline: float | None = None  # the `time.monotonic()` value by which responses must arrive

    def __init__(self, python: str | Path, module: str) -> None:
        self._command = [str(python), "-m", module]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True, cwd=REPOSITORY)

    def send_request(self, method: str, *arguments: Any) -> None:
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)

    def receive_response(self) -> Any:
        """Waits for the response to the one pending request.

        Raises CalledProcessError if the worker has exited. At `deadline`, kills the worker and raises TimeoutExpired.
        """
        assert self._process.stdout is not None
        timeout = None if self.deadline is None else max(0, self.deadline - time.monotonic())
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            self._process.kill()
            raise subprocess.TimeoutExpired(self._command, timeout)
        if not (line := self._process.stdout.readline()):
            raise subprocess.CalledProcessError(self._process.wait(), self._command)
        return json.loads(line)

    def call(self, method: str, *arguments: Any) -> Any:
        self.send_request(method, *arguments)
        return self.receive_response()

    def close(self) -> None:
        """Closes the worker's stdin, and waits for it to exit."""
        self._process.communicate()


def serve_requests(*handlers: Callable[..., Any]) -> None:
    """Answers each request on stdin by calling the handler with that name. Other output is redirected to stderr."""
    handlers_by_name = {handler.__name__: handler for handler in handlers}
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as responses:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for method, *arguments in map(json.loads, sys.stdin):
            print(json.dumps(handlers_by_name[method](*arguments)), file=responses, flush=True)
