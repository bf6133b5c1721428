"""A worker that kills itself at the moments for which a folder holds tickets, one death each."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

TICKETS, KILL = Path(sys.argv.pop(1)), int(sys.argv.pop(1))


def takes_ticket(moment):
    for ticket in TICKETS.glob(f"{moment}-*"):
        with suppress(FileNotFoundError, PermissionError):  # Another worker was quicker.
            ticket.unlink()
            return True
    return False


def die(moment):
    if takes_ticket(moment):
        os.kill(os.getpid(), KILL)


def main():
    die("starting")

    from tilert.pool import channel, worker
    from tilert.runtime.driver import Frame, TileState
    from tilert.runtime.executor import Executor

    compute, send, receive = Executor.compute, channel.Channel.send, channel.Channel.receive

    def mortal_compute(self, tile, pause=None):
        is_due = tile % 4 == 2
        if is_due:
            die("claimed")
        compute(self, tile, pause)
        if is_due:
            die("computed")
        if is_due and self.has_driver and takes_ticket("uncounted"):
            ctypes.memset(self._frame[Frame.DONE] + tile, TileState.DONE, 1)
            os.kill(os.getpid(), KILL)

    def mortal_send(self, encoded):
        if encoded == channel.FINISHED:
            die("answering")
        send(self, encoded)

    def mortal_receive(self):
        message = receive(self)
        die(type(message).__name__)
        return message

    Executor.compute = mortal_compute
    channel.Channel.send, channel.Channel.receive = mortal_send, mortal_receive
    worker.main()


if __name__ == "__main__":
    main()
