"""Messages with descriptors over a Unix socket. Each is one packet, so a sender that dies leaves no half of one."""

from __future__ import annotations

import array
import errno
import mmap
import pickle
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from devloader.engine.interrupts import HeldInterrupt
from devloader.engine.memory.system import MAP_POPULATE, Descriptor, memory_file

# A socket's buffer takes about 200 kB. A longer message goes in a memory file of its own, behind this packet.
_MOST_INLINE = 32 << 10
_IN_FILE = b"@"

# Linux's values, as plain integers: operations on the socket module's flag objects cost a microsecond each.
NO_WAIT = 0x40
_TRUNCATED, _NO_SIGNAL, _CLOSE_ON_EXEC = 0x8, 0x4000, 0x40000000
_ANCILLARY_BYTES = 64


class Packet(NamedTuple):
    data: bytes
    files: Sequence[Descriptor]


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return ends


def packet(pickled: bytes, files: Sequence[Descriptor] = ()) -> Packet:
    if len(pickled) <= _MOST_INLINE:
        return Packet(pickled, files)
    with HeldInterrupt():
        overflow = memory_file()
    with open(overflow.fd, "wb", closefd=False) as stream:
        stream.write(pickled)
    return Packet(_IN_FILE, [*files, overflow])


def padded(message: Packet) -> Packet:
    """So that only a few that carry descriptors fit in a socket.

    The kernel limits the descriptors that a user has in flight. Tasks must not use that up, or no reply could be sent.
    """
    return Packet(message.data.ljust(_MOST_INLINE), message.files) if message.files else message


def send(end: socket.socket, message: Packet, flags: int = 0) -> bool:
    """False if it must be tried again later. Raises ConnectionError if the other end has gone."""
    try:
        if message.files:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fd for file in message.files]))
            end.sendmsg([message.data], [rights], flags | _NO_SIGNAL)
        else:
            end.send(message.data, flags | _NO_SIGNAL)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS):
            return False
        raise
    return True


def receive(end: socket.socket) -> tuple[Any, list[Descriptor]]:
    """The next message, unpickled, and its descriptors. Raises ConnectionError after the other end's last."""
    data, ancillary, flags, _ = end.recvmsg(_MOST_INLINE, _ANCILLARY_BYTES, _CLOSE_ON_EXEC)
    files = [Descriptor(fd) for fd in array.array("i", ancillary[0][2])] if ancillary else []
    if flags & _TRUNCATED:
        raise OSError(errno.EMFILE, "Too many open files")
    if not data:
        raise ConnectionResetError
    if not data.startswith(_IN_FILE):
        return pickle.loads(data), files
    overflow = files.pop()
    with mmap.mmap(overflow.fd, 0, mmap.MAP_SHARED | MAP_POPULATE, mmap.PROT_READ) as pickled:
        return pickle.loads(pickled), files
