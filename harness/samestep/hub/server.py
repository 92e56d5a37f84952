"""An HTTP server on a socket that is already listening."""

from __future__ import annotations

import contextlib
import http.server
import selectors
import socket
import threading
from collections.abc import Callable, Iterator

from samestep.hub.messages import Answer, Failure, Request

#: No request that the gateway has to understand is longer. The rest of a longer one is read and thrown away.
_LONGEST_BODY = 16 * 2**20


class Server:
    """Answers each connection in a thread. Unlike the standard library's servers, it does not poll for its end."""

    def __init__(self, listener: socket.socket, answer: Callable[[Request], Answer]) -> None:
        self._listener, self._answer = listener, answer
        self._connections: set[socket.socket] = set()
        self._stop, self._stopped = socket.socketpair()
        self._thread = threading.Thread(target=self._accept, name="hub gateway", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.close()
        self._thread.join()
        for connection in self._connections.copy():
            with contextlib.suppress(OSError):  # its thread has closed it meanwhile
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, self._stopped, selectors.DefaultSelector() as selector:
            self._listener.setblocking(False)
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._stopped, selectors.EVENT_READ)
            while all(key.fileobj is self._listener for key, _ in selector.select()):
                with contextlib.suppress(OSError):  # the client has left again
                    connection, _ = self._listener.accept()
                    self._connections.add(connection)
                    threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        # Once an answer has begun, hanging up is the only way to say that it is incomplete.
        with connection, contextlib.suppress(OSError, Failure):
            _Handler(connection, self._answer)
        self._connections.discard(connection)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, connection: socket.socket, answer: Callable[[Request], Answer]) -> None:
        self._answer = answer
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def log_message(self, format: str, *args: object) -> None:
        """Nothing is logged, because requests hold tokens."""

    def _respond(self) -> None:
        body = bytearray()
        try:
            for piece in self._receive():
                body += piece[: _LONGEST_BODY - len(body)]
        except ValueError:
            self.send_error(400, "The length of the body is no number")
            return
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self._answer(Request(self.command, path, query, headers, bytes(body)))
        try:
            self._send(answer)
        finally:
            if answer.chunks:
                answer.chunks.close()

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _respond

    def _receive(self) -> Iterator[bytes]:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            yield from self._read(int(self.headers.get("Content-Length", 0)))
            return
        while length := int(self.rfile.readline(100).partition(b";")[0], 16):
            yield from self._read(length)
            self.rfile.readline(2)
        self.rfile.readline(2)

    def _read(self, length: int) -> Iterator[bytes]:
        while length > 0 and (piece := self.rfile.read(min(length, 2**16))):
            length -= len(piece)
            yield piece

    def _send(self, answer: Answer) -> None:
        is_head = self.command == "HEAD"
        headers = dict(answer.headers)
        if not is_head and not answer.chunks:
            headers["content-length"] = str(len(answer.body))
        if is_chunked := not is_head and "content-length" not in headers:
            headers["transfer-encoding"] = "chunked"
        self.send_response(answer.status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        for chunk in () if is_head else answer.chunks or [answer.body]:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if is_chunked else chunk)
        if is_chunked:
            self.wfile.write(b"0\r\n\r\n")
