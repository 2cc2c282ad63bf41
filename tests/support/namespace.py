"""A Linux namespace whose only network is its own loopback, and whose processes all end with it.

As a program, this file is the namespace's first process. It hands out sockets, so that a test that
stays outside can reach the servers inside.
"""

import fcntl
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
KINDS = ["--user", "--net", "--uts", "--pid", "--mount"]


class Namespace:
    def __init__(self, pid, channel):
        self.pid, self._channel, self._lock = pid, channel, threading.Lock()

    def command(self, *words, folder=Path()):
        """The command that runs `words` inside, as its child. They may start with NAME=value."""
        enter = ["nsenter", "--target", self.pid, *KINDS, "--preserve-credentials"]
        return list(map(str, [*enter, "env", "--chdir", folder.absolute(), *words]))

    def socket(self):
        with self._lock:
            self._channel.send(b"?")
            return socket.socket(fileno=socket.recv_fds(self._channel, 1, 1)[1][0])

    def processes(self, word):
        """Those with `word` in their command line."""
        own = Path(f"/proc/{self.pid}/ns/net").readlink()
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                inside = Path(f"/proc/{process.pid}/ns/net").readlink() == own
                found += [process] * (inside and word in " ".join(process.cmdline()))
        return found

    def attempts_to_leave(self):
        """The kernel's count of the IPv4 packets and connections that it had no route for."""
        names, values = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        return int(values.split()[names.split().index("OutNoRoutes")])


@contextmanager
def namespace():
    from support.oracles import absent  # Not at the top, as the program has no such path.

    unshare = ["unshare", *KINDS, "--map-root-user", "--mount-proc", "--kill-child"]
    ours, theirs = socket.socketpair()
    with subprocess.Popen([*unshare, sys.executable, "-I", __file__], stdin=theirs) as holder, ours:
        theirs.close()
        if not ours.recv(1):
            absent("this machine does not let `unshare` make a namespace")
        yield Namespace(psutil.Process(holder.pid).children()[0].pid, ours)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Orphans come here, and must not linger.
    socket.sethostname("localhost")  # Or looking up our own name would ask a name server.
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    channel = socket.socket(fileno=0)
    channel.send(b"!")
    while channel.recv(1):
        with socket.socket() as fresh:
            socket.send_fds(channel, [b"!"], [fresh.fileno()])
