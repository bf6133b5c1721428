import errno
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from math import inf

import pytest

from tests.systems import IS_WINDOWS
from tilert.pool import channel


@pytest.fixture
def ends():
    """Over loopback, which is how Windows makes a pair of sockets."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as near, server.accept()[0] as far:
            yield channel.Channel(near), channel.Channel(far)


def test_numbers_and_long_messages_arrive_whole_and_in_order(ends):
    long = channel.Parked([bytes(5 << 20)])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(ends[0].send, channel.encode(long) + channel.encode_number(7))
        assert [ends[1].receive(), ends[1].receive()] == [long, 7]


def test_a_message_that_breaks_off_ends_in_a_timeout_or_the_end_of_file(ends):
    near, far = ends
    near.send(channel.encode(channel.Park())[:-1])
    far.set_timeout(0.01)
    with pytest.raises(TimeoutError):
        far.receive()
    near.socket.close()
    far.set_timeout(None)
    with pytest.raises(EOFError):
        far.receive()


class Crowded(socket.socket):
    """Like a socket of macOS with too little room, it refuses a descriptor some times."""

    refusals = 3

    def sendmsg(self, *arguments):
        if self.refusals:
            self.refusals -= 1
            raise OSError(errno.EMSGSIZE, "Message too long")
        return super().sendmsg(*arguments)


@pytest.mark.skipif(IS_WINDOWS, reason="Windows shares blocks by name")
def test_a_descriptor_waits_for_room_until_the_timeout(tmp_path):
    ours, theirs = socket.socketpair()
    with Crowded(fileno=ours.detach()) as crowded, theirs, (tmp_path / "x").open("w") as file:
        near, far = channel.Channel(crowded), channel.Channel(theirs)
        near.send(channel.encode_number(7), file.fileno())
        assert far.receive() == 7
        with os.fdopen(far.receive_descriptor()) as received:
            assert os.path.sameopenfile(received.fileno(), file.fileno())
        crowded.refusals = inf
        near.set_timeout(0.01)
        with pytest.raises(TimeoutError):
            near.send(channel.encode_number(7), file.fileno())
