"""A TCP or TLS socket that tells when its bytes arrived, however late they are read."""

import asyncio
import select
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, time

# Linux's number; Python has no name for it.
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
_CONTROL = socket.CMSG_SPACE(_TIMESPEC.size)
_READ = 1 << 16
_SYNC_SECONDS = 20e-6
_UNREAD_SECONDS = 0.005


def _ask_for_stamps(end: socket.socket) -> None:
    with suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)


class Receiver:
    """Has a process's sockets read, and relates their stamps, which are on the wall clock, to `monotonic`."""

    def __init__(self) -> None:
        self.offset = time() - monotonic()
        self.reads = self.unstamped = 0
        self.readers: dict[int, Callable[[], None]] = {}
        # The loop's own polling repeats while over 1024 sockets are ready, which holds up every send.
        self._poll, self._polled = select.epoll(), monotonic()
        asyncio.get_running_loop().add_reader(self._poll.fileno(), self._read_ready)
        # The kernel begins to stamp a little after the first socket asks, and stops with the last.
        self._asking = socket.socket()
        _ask_for_stamps(self._asking)

    def watch(self, fd: int, read: Callable[[], None]) -> None:
        self.readers[fd] = read
        self._poll.register(fd, select.EPOLLIN)

    def _read_ready(self) -> None:
        readers = self.readers
        for fd, _ in self._poll.poll(0, len(readers) + 1):
            readers[fd]()
        self._polled = monotonic()

    def keep_up(self) -> None:
        """Between sends, of which one turn of the loop may hold thousands."""
        if monotonic() - self._polled > _UNREAD_SECONDS:
            self._read_ready()

    def sync(self) -> None:
        """To be called often, as the wall clock may be set at any time."""
        before, wall, after = monotonic(), time(), monotonic()
        if after - before < _SYNC_SECONDS:
            self.offset = wall - after

    def kernel_stamped(self) -> bool:
        """Whether nearly all reads since the last call were timed by the kernel."""
        used = 10 * self.unstamped <= self.reads
        self.reads = self.unstamped = 0
        return used


class Wire:
    """asyncio's transports drop the stamps, so this reads the socket, and runs TLS in memory."""

    def __init__(self, family: int, receiver: Receiver) -> None:
        self.open = True
        self.at = 0.0
        """When the latest bytes of the last read arrived. The kernel keeps no stamp for those before."""
        self.stamped = True
        """False once a read since the last `write` had to be timed by this process."""
        self.written = 0.0
        """When the kernel last took bytes to send."""
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._fd = self._socket.fileno()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _ask_for_stamps(self._socket)
        self._unsent = b""
        self._tls: ssl.SSLObject | None = None

    async def connect(self, address: tuple[object, ...], tls: ssl.SSLContext | None, host: str) -> None:
        """Raises `OSError`."""
        await self._loop.sock_connect(self._socket, address)
        if tls:
            self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            self._tls = tls.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
            while True:
                with suppress(ssl.SSLWantReadError):
                    self._tls.do_handshake()
                    break
                await self._loop.sock_sendall(self._socket, self._outgoing.read())
                if not (data := await self._loop.sock_recv(self._socket, _READ)):
                    raise ConnectionResetError("the server closed the connection in the TLS handshake")
                self._incoming.write(data)
            await self._loop.sock_sendall(self._socket, self._outgoing.read())

    def listen(self, received: Callable[[bytes], None], lost: Callable[[OSError | None], None]) -> None:
        self._received, self._lost = received, lost
        self._receiver.watch(self._fd, self._read)

    def write(self, data: bytes) -> float:
        """Gives the time at which the bytes began to leave."""
        if self._tls:
            self._tls.write(data)
            data = self._outgoing.read()
        self._unsent += data
        self.stamped, self.at = True, monotonic()
        self._flush()
        return self.at

    def close(self) -> None:
        if self.open:
            self.open = False
            self._receiver.readers.pop(self._fd, None)
            self._loop.remove_writer(self._fd)
            self._socket.close()
            if self._tls:  # Its buffers are large, and the collector seldom runs.
                del self._incoming, self._outgoing
                self._tls = None

    def _flush(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent = b""  # Reading finds the end, and before it any reply that says why.
        self.written = monotonic()
        if self._unsent:
            self._loop.add_writer(self._fd, self._flush)
        else:
            self._loop.remove_writer(self._fd)

    def _read(self) -> None:
        try:
            data, control, _, _ = self._socket.recvmsg(_READ, _CONTROL)
        except BlockingIOError:
            return
        except OSError as error:
            self._lose(error)
            return
        if not data:
            self._lose(None)
            return
        receiver, now, at = self._receiver, monotonic(), -1.0
        receiver.reads += 1
        if control:
            seconds, nanoseconds = _TIMESPEC.unpack(control[0][2])
            at = seconds - receiver.offset + nanoseconds * 1e-9
        if self.at <= at <= now:
            self.at = at
        else:
            # There is no stamp, or the wall clock has just been set.
            self.at, self.stamped = now, False
            receiver.unstamped += 1
        if self._tls:
            self._decrypt(self._tls, data)
        else:
            self._received(data)

    def _decrypt(self, tls: ssl.SSLObject, data: bytes) -> None:
        self._incoming.write(data)
        while self.open and (self._incoming.pending or tls.pending()):
            try:
                text = tls.read(_READ)
            except ssl.SSLWantReadError:
                break
            except ssl.SSLError as error:
                self._lose(error)
                break
            if text:
                self._received(text)
            else:
                self._lose(None)

    def _lose(self, error: OSError | None) -> None:
        self.at = monotonic()
        self.close()
        self._lost(error)
