"""The program of a worker process: a line of JSON in, a line of JSON out."""

import ctypes
import faulthandler
import json
import os
import signal
import sys
import threading
import time

from envs_jax.host.serving import Request, Server

_PR_SET_PDEATHSIG = 1


def main(parent: int, stacks: int) -> None:
    _die_with(parent)
    faulthandler.register(signal.SIGUSR1, stacks)
    # A scheduler signals all of a job's processes, and the run needs this one until it has saved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    # Whatever an environment prints or reads must not get into the messages.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    server = Server(*json.loads(requests.readline()))
    print(json.dumps("ready"), file=replies, flush=True)
    for line in requests:
        print(json.dumps(server(Request(*json.loads(line)))), file=replies, flush=True)


def _die_with(parent: int) -> None:
    """Even if that is killed, and the environment hangs in code that holds Python's lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
