"""What Firecracker and a guest say is not trusted. Socket pairs stand in for them."""

import errno
import socket
import struct
import threading
from contextlib import closing

import pytest

from aenv_firecracker import api, requests
from aenv_firecracker.control import Control, InitCall
from aenv_firecracker.vm_log import VmLog


def answering(status, body):
    ours, theirs = socket.socketpair()
    theirs.sendall(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))
    with theirs:
        return api.send(ours, requests.to_describe())


def test_a_fault_keeps_its_errno_and_garbage_is_a_broken_connection():
    with pytest.raises(OSError, match="refused GET /") as caught:
        answering(400, b'{"fault_message": "No space left on device (os error 28)"}')
    assert caught.value.errno == errno.ENOSPC
    for garbage in b"[" * 50_000, b"\xff":
        with pytest.raises(ConnectionError):
            answering(200, garbage)


def test_a_request_is_sent_in_one_piece():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)  # keeps the pieces apart
    with theirs:
        theirs.sendall(b"HTTP/1.1 204 \r\n\r\n")
        api.send(ours, requests.to_pause())
        sent = b'PATCH /vm HTTP/1.1\r\nContent-Length: 19\r\n\r\n{"state": "Paused"}'
        assert theirs.recv(999) == sent


def guest(*behaviours):
    """Each takes one connection, after its request."""
    left = list(behaviours)

    def connect(name, timeout):
        ours, theirs = socket.socketpair()

        def serve(behave):
            with theirs:
                theirs.recv(99)
                theirs.sendall(b"OK 1\n")
                theirs.recv(48, socket.MSG_WAITALL)
                behave(theirs)

        threading.Thread(target=serve, args=[left.pop(0)], daemon=True).start()
        return ours

    return connect


def replying(error, *numbers, count=None):
    reply = struct.pack(f"<II{len(numbers)}Q", error, count or len(numbers), *numbers)
    return lambda connection: connection.sendall(reply)


def test_a_request_is_repeated_after_a_reset_that_shows_only_when_nudged():
    control = Control(guest(lambda connection: connection.recv(1), replying(0, 1, 2)), 60)
    assert control.status()[:3] == (1, 2, 0)


class AnsweredCalls:
    """Gives connections on which the guest has said these words already."""

    def __init__(self, *answers):
        self.answers, self.ours, self.theirs = list(answers), [], []

    def __call__(self, name, timeout):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        for words in self.answers.pop(0):
            theirs.sendall(words)
        self.ours.append(ours)
        self.theirs.append(theirs)
        return ours

    def close(self):
        for each in self.ours + self.theirs:
            each.close()


ACCEPTS, REFUSES, REPLIES = [b"OK 1\n"], [b"no"], [b"OK 1\n", bytes(8)]


def test_the_agent_is_called_during_a_wake_and_that_call_is_used_once():
    with closing(AnsweredCalls(REPLIES, ACCEPTS, ACCEPTS)) as calls:
        (control := Control(calls, 60)).ask(InitCall.WAKE, calls_agent=True)
        assert [each.recv(99) for each in calls.theirs] == [b"CONNECT 2\n", b"CONNECT 1\n"]
        assert [control.dial_agent(), control.dial_agent()] == calls.ours[1:]


def test_an_early_call_is_made_anew_if_it_was_refused_or_a_save_may_have_reset_it():
    with closing(AnsweredCalls(REPLIES, REFUSES, ACCEPTS)) as calls:
        (control := Control(calls, 60)).ask(InitCall.WAKE, calls_agent=True)
        assert control.dial_agent() is calls.ours[2]
    with closing(AnsweredCalls(REPLIES, ACCEPTS, REPLIES, ACCEPTS)) as calls:
        (control := Control(calls, 60)).ask(InitCall.WAKE, calls_agent=True)
        control.ask(InitCall.FREEZE_AND_FLUSH)
        assert (control.dial_agent(), calls.ours[1].fileno()) == (calls.ours[3], -1)


def test_a_guest_chooses_neither_the_kind_of_error_nor_the_size_of_a_reply():
    with pytest.raises(OSError, match="the guest's kernel says") as caught:
        Control(guest(replying(errno.ESRCH)), 60).ask(InitCall.FLUSH)
    assert type(caught.value) is OSError
    flood = replying(0, *range(1 << 16), count=1 << 31)
    assert len(Control(guest(flood), 60).ask(InitCall.SEAL)) == 1 << 16


def test_a_panic_is_found_above_its_trace(tmp_path):
    lines = ["Kernel panic - not syncing: why", " ? guess+0x1", "RAX: 0 RBX: 0", "call\x1b+0x2"]
    console = "".join(f"[   1.000000] {line}\r\n" for line in lines)
    (tmp_path / "journal").write_bytes(bytes(4) + console.encode())
    journal = VmLog(tmp_path / "journal")
    assert journal.cause() == lines[0]
    assert journal.console == f"{lines[0]} | call+0x2"
