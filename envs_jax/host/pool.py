"""Runs environments where they can fail, hang or die without taking the caller along."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from envs_jax.host import alarms
from envs_jax.host.protocol import Observation
from envs_jax.host.serving import Failure, Request, Server

_START_SECONDS = 300  # for a process to import this package, on a busy network disk
TRIES = 3  # of a request, each after the first with a new instance of the environment
NEEDS_PROCESS = Failure(
    "The environment uses an alarm signal, as math-verify does, which works only in a worker "
    "process. Workers cannot import from a script or a notebook: move the class or the grader to "
    "a module, and set env.workers to 1."
)


class _Thread:
    """A worker that serves requests on a thread of this process.

    A thread cannot be stopped, so one that hangs is left behind.
    """

    def __init__(self, entry: str, arguments: dict[str, Any]) -> None:
        self._requests = queue.SimpleQueue[Request | None]()
        self.replies = queue.SimpleQueue[Observation | Failure | None]()
        server = Server(entry, arguments)
        alarms.watch()
        self._thread = threading.Thread(target=self._serve, args=[server], daemon=True)
        self._thread.start()

    def _serve(self, server: Server) -> None:
        while True:
            request = self._requests.get()
            if request is None:
                return
            reply = server(request)
            self.replies.put(NEEDS_PROCESS if alarms.wanted() else reply)

    def send(self, request: Request) -> None:
        self._requests.put(request)

    def stack(self) -> str:
        """Returns the thread's current stack trace."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def stop(self) -> None:
        """Asks the thread to end, and wakes any caller that waits for a reply."""
        self._requests.put(None)
        self.replies.put(None)


class _Process:
    """A worker that serves requests in a child process, which runs `envs_jax.host.worker`."""

    def __init__(self, entry: str, arguments: dict[str, Any]) -> None:
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        # Nothing is written to this pipe. When it closes, the worker knows that the run has ended.
        lifeline, write_end = os.pipe()
        self._lifeline = os.fdopen(write_end, "wb")
        descriptors = lifeline, self._stacks.fileno()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "envs_jax.host.worker", *map(str, descriptors)],
            pass_fds=descriptors,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu"},
            start_new_session=True,  # Out of Ctrl-C's reach, and one group with its children.
        )
        os.close(lifeline)
        self.replies = queue.SimpleQueue[Observation | Failure | None]()
        threading.Thread(target=self._listen, daemon=True).start()
        self.send((entry, arguments))
        # Wait for the worker's first message, so that its start does not count against a request's
        # timeout. If it has died instead, leave that for `Pool._ask` to find.
        with contextlib.suppress(queue.Empty):
            if self.replies.get(timeout=_START_SECONDS) is None:
                self.replies.put(None)

    def _listen(self) -> None:
        """Queues each reply of the process, and then `None` once its output has ended."""
        assert self._process.stdout
        with self._process.stdout as lines, contextlib.suppress(ValueError):
            for reply in map(json.loads, lines):
                is_failure = isinstance(reply, dict)
                self.replies.put(Failure(**reply) if is_failure else Observation(*reply))
        self.replies.put(None)

    def send(self, message: tuple) -> None:
        with contextlib.suppress(OSError, ValueError):  # The listener reports a death.
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def stack(self) -> str:
        """Returns the process's stack trace, which it writes to a file when it is signalled."""
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.2)
        self._stacks.seek(0)
        return self._stacks.read().decode(errors="replace")

    def stop(self) -> int:
        """Kills the process and its children, and returns its exit status."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._stacks.close()
        self._lifeline.close()
        return self._process.wait()


class Pool:
    """Plays requests on worker processes, with a timeout and retries.

    `entry` names the environment's class as `module:name`, and `arguments` are its arguments. If
    `workers` is 0, one thread of this process serves all slots, one call at a time.

    Workers start when they are first needed, and again after a failure. The games that were in a
    lost worker go on, since a request holds all of its actions. An environment that turns out to
    need a main thread is moved to a worker process.
    """

    def __init__(self, entry: str, arguments: dict[str, Any], workers: int, timeout: float) -> None:
        self._entry, self._arguments = entry, arguments
        self._worker_class: type[_Process | _Thread] = _Process if workers else _Thread
        self._timeout = timeout
        self._closed = False
        self._running: list[_Process | _Thread | None] = [None] * max(workers, 1)
        # One thread for each worker hands it its requests, one at a time.
        self._dispatchers = [ThreadPoolExecutor(1) for _ in self._running]

    def play(
        self,
        requests: Sequence[Request],
        failed: Callable[[Request, Failure], bool] = lambda *_: False,
    ) -> list[Observation | Failure]:
        """Returns an observation or a failure for each request, in the order of the requests.

        `failed` is called for a request that has failed `TRIES` times. If it returns true, the
        remaining requests are given up.
        """
        stop = threading.Event()
        given_up = Failure("The request was not played.")

        def play_with_retries(request: Request) -> Observation | Failure:
            for _ in range(TRIES):
                if stop.is_set() or self._closed:
                    return given_up
                reply = self._ask(request.slot % len(self._running), request)
                if isinstance(reply, Observation):
                    return reply
                failure = reply
            if failed(request, failure):
                stop.set()
            return failure

        jobs = []
        try:
            for request in requests:
                dispatcher = self._dispatchers[request.slot % len(self._dispatchers)]
                jobs.append(dispatcher.submit(play_with_retries, request))
        except RuntimeError:  # The pool is closed, or Python is exiting, under a running rollout.
            return [given_up] * len(requests)
        return [job.result() for job in jobs]

    def _ask(self, number: int, request: Request) -> Observation | Failure:
        """Tries a request once on worker `number`, which is started if it is not running.

        A worker that hangs, dies or needs a main thread is stopped, and the next try replaces it.
        """
        try:
            worker = self._running[number] or self._worker_class(self._entry, self._arguments)
        except OSError as error:
            return Failure(f"A worker process cannot be started: {error}")
        self._running[number] = worker
        worker.send(request)
        try:
            reply = worker.replies.get(timeout=self._timeout)
        except queue.Empty:
            timed_out = f"The environment did not answer within {self._timeout:g} seconds."
            reply = Failure(worker.stack() + timed_out)
        else:
            if reply is None:
                reply = Failure(f"The worker process has died, with status {worker.stop()}.")
            elif reply is not NEEDS_PROCESS:
                return reply
            elif not self._is_in_a_script():
                self._worker_class = _Process
        worker.stop()
        self._running[number] = None
        return reply

    def _is_in_a_script(self) -> bool:
        """Returns whether the class, or a function among its arguments, is in `__main__`."""
        names = self._entry, *self._arguments.values()
        return any(isinstance(name, str) and name.startswith("__main__:") for name in names)

    def close(self) -> None:
        """Stops all workers. Any later request gets a `Failure`."""
        self._closed = True
        for worker in filter(None, self._running):
            worker.stop()
        for dispatcher in self._dispatchers:
            dispatcher.shutdown()
