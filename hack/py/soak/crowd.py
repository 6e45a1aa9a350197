"""Thousands of clients, and a server to answer them, on one event loop."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from bench.pages import TINY_PAGE
from processes import wait_for

Request = tuple[bytes, dict[str, str]]

EVENTS = (
    b'data: {"choices":[{"text":"a"}]}\n\n'
    b'data: {"usage":{"prompt_tokens":11,"completion_tokens":5}}\n\ndata: [DONE]\n\n'
)
PIECE_BYTES = 1 << 16


def chat(content: object, model: str = "m") -> bytes:
    return json.dumps({"model": model, "messages": [{"role": "user", "content": content}]}).encode()


async def write_all(writer: asyncio.StreamWriter, head: str, body: bytes) -> None:
    """In pieces, so that many connections can share one large body."""
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode())
    for start in range(0, len(body), PIECE_BYTES):
        writer.write(body[start : start + PIECE_BYTES])
        await writer.drain()
        await asyncio.sleep(0)  # drain() need not yield, and the other connections have time-outs.


async def skip_body(reader: asyncio.StreamReader, head: bytes) -> None:
    if length := head.partition(b"content-length:")[2]:
        await reader.readexactly(int(length.split()[0]))
        return
    while size := int(await reader.readuntil(b"\r\n"), 16):
        await reader.readexactly(size + 2)
    await reader.readexactly(2)


class Server:
    """Streams a short reply to each request while it `is_open`, and serves `page` as metrics."""

    def __init__(self, page: bytes = TINY_PAGE.encode()) -> None:
        self.page, self.scrapes, self.is_open = page, 0, asyncio.Event()
        self.is_open.set()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        server = await asyncio.start_server(self.serve, "127.0.0.1", 0, backlog=1024)
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()
            await asyncio.sleep(0.01)  # A task that is cancelled before it starts logs an error.

    async def await_scrapes(self, more: int) -> None:
        wanted = self.scrapes + more
        await asyncio.to_thread(wait_for, lambda: self.scrapes >= wanted, "scrapes", 300)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                if head.startswith(b"get "):
                    self.scrapes += 1
                    await write_all(writer, "HTTP/1.1 200 OK\r\n", self.page)
                    continue
                await self.is_open.wait()
                await skip_body(reader, head)
                events = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
                await write_all(writer, events, EVENTS)
        writer.close()


class Crowd:
    """Sends each request on a connection of its own, and counts the statuses that come."""

    def __init__(self, port: int, patience: float = 600) -> None:
        self.port, self.patience = port, patience
        self.statuses: Counter[str] = Counter()
        self.clients: list[asyncio.Task[None]] = []

    async def send(self, requests: Iterable[Request], at_once: int, waits: bool = True) -> None:
        """`at_once` limits the open requests, or only the uploads unless it `waits` for replies."""
        turns = asyncio.Semaphore(at_once)
        for request in requests:
            await turns.acquire()
            is_sent = asyncio.get_running_loop().create_future()
            self.clients.append(client := asyncio.create_task(self.ask(request, is_sent)))
            (client if waits else is_sent).add_done_callback(lambda _: turns.release())
        for _ in range(at_once):
            await turns.acquire()

    async def finish(self) -> str:
        await asyncio.gather(*self.clients)
        return ", ".join(f"{count} {status}" for status, count in self.statuses.most_common())

    async def ask(self, request: Request, is_sent: "asyncio.Future[None]") -> None:
        body, headers = request
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: h\r\nconnection: close\r\n{lines}"
        writer = None
        try:
            try:
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                await write_all(writer, head, body)
            finally:
                is_sent.set_result(None)
            del request, body
            reply = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), self.patience)
            if (status := reply.split()[1].decode()) == "200":
                await asyncio.wait_for(reader.readuntil(b"[DONE]"), self.patience)
            self.statuses[f"got {status}"] += 1
        except asyncio.TimeoutError:
            self.statuses["gave up"] += 1
        except (OSError, asyncio.IncompleteReadError):
            self.statuses["were cut off"] += 1
        finally:
            if writer:
                writer.transport.abort()
