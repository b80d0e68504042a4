"""The program of a worker process: a line of JSON in, a line of JSON out."""

import faulthandler
import json
import os
import signal
import subprocess
import sys

from envs_jax.host.serving import Failure, Request, Server

# When the run's end of the lifeline closes, this kills the worker and all that it has started. It
# is a process, because an environment may hang in code that holds Python's lock.
_WATCH = 'trap "" TERM; read line; kill -9 0'


def main(lifeline: int, stacks: int) -> None:
    """Answers requests from standard input until it closes.

    Both arguments are file descriptors. `lifeline` is a pipe that closes when the run ends, and
    `stacks` is the file that gets this process's stack trace on `SIGUSR1`.
    """
    subprocess.Popen(["/bin/sh", "-c", _WATCH], stdin=lifeline, stdout=subprocess.DEVNULL)
    faulthandler.register(signal.SIGUSR1, stacks)
    # A scheduler signals all of a job's processes, and the run needs this one until it has saved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    # Whatever an environment prints or reads must not get into the messages.
    requests = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    entry, arguments = json.loads(requests.readline())
    server = Server(entry, arguments)
    print(json.dumps({"cause": "ready"}), file=replies, flush=True)
    for line in requests:
        reply = server(Request(*json.loads(line)))
        message = reply._asdict() if isinstance(reply, Failure) else reply
        print(json.dumps(message), file=replies, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
