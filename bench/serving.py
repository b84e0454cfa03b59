"""Loads a server that it starts on a free loopback port: Tilewright's, or with --llama a `llama-server`.

serving.py BINARY MODEL --streams 1 8 [--llama] [-- SERVER OPTIONS]   tokens a second, and time to the first token
serving.py BINARY MODEL --streams 64 --soak 600                       clients that leave at random, and memory
"""

import argparse
import asyncio
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"


async def events(port: int, body: dict[str, Any]) -> AsyncGenerator[bytes, None]:
    """A streamed completion's events, unparsed, so that this client keeps up with a GPU."""
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        data = json.dumps({"stream": True, "stream_options": {"include_usage": True}, "temperature": 0, **body})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(data)}\r\n"
        writer.write(f"{head}Content-Type: application/json\r\n\r\n{data}".encode())
        if b" 200 " not in (status := await reader.readline()):
            raise ConnectionError(status.decode())
        rest = b""
        while received := await reader.read(1 << 16):
            *lines, rest = (rest + received).split(b"\n")
            for line in lines:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    yield line[6:]
        raise ConnectionError("the stream was cut off")
    finally:
        writer.close()


async def answer(port: int, prompt: list[int], tokens: int, banned: Sequence[int] = ()) -> tuple[float, int]:
    """The seconds to the first token, and the number of tokens."""
    start, first, last = time.perf_counter(), 0.0, b""
    async for event in events(
        port, {"prompt": prompt, "max_tokens": tokens, "logit_bias": dict.fromkeys(banned, -100)}
    ):
        first, last = first or time.perf_counter() - start, event
    return first, json.loads(last)["usage"]["completion_tokens"]


def new_prompt(tokens: int) -> list[int]:
    return [random.randrange(1000, 30000) for _ in range(tokens)]


async def throughput(port: int, streams: int, arguments: argparse.Namespace) -> None:
    async def client(count: int) -> list[tuple[float, int]]:
        return [
            await answer(port, new_prompt(arguments.prompt_tokens), arguments.max_tokens, arguments.ban)
            for _ in range(count)
        ]

    await asyncio.gather(*(client(arguments.warmup) for _ in range(streams)))
    start = time.perf_counter()
    answers = [
        one for each in await asyncio.gather(*(client(arguments.rounds) for _ in range(streams))) for one in each
    ]
    seconds, firsts = time.perf_counter() - start, sorted(first * 1e3 for first, _ in answers)
    tokens = sum(tokens for _, tokens in answers)
    if tokens < len(answers) * arguments.max_tokens:
        raise ValueError("some answers ended early; give the model's end tokens to --ban")
    row = {"streams": streams, "answers": len(answers), "tokens": tokens, "tokens_per_second": tokens / seconds}
    print(
        json.dumps(
            {**row, "first_ms_median": firsts[len(firsts) // 2], "first_ms_p99": firsts[len(firsts) * 99 // 100]}
        )
    )


async def soak(port: int, streams: int, seconds: float, pid: int) -> None:
    counts, end = {"answered": 0, "left": 0, "failed": 0}, time.monotonic() + seconds

    async def client() -> None:
        while time.monotonic() < end:
            prompt, tokens = new_prompt(random.randint(1, 100)), random.randint(1, 32)
            patience = random.choice([None, 10 ** random.uniform(-3, 1.5)])
            try:
                async with (
                    asyncio.timeout(patience),
                    aclosing(events(port, {"prompt": prompt, "max_tokens": tokens})) as stream,
                ):
                    *_, last, usage = [json.loads(event) async for event in stream]
                is_whole = (
                    last["choices"][0]["finish_reason"] == "stop" or usage["usage"]["completion_tokens"] == tokens
                )
                counts["answered" if is_whole else "failed"] += 1
            except TimeoutError:
                counts["left"] += 1
            except (OSError, KeyError, ValueError):
                counts["failed"] += 1

    clients = asyncio.gather(*(client() for _ in range(streams)))
    while not clients.done():
        await asyncio.wait([clients], timeout=seconds / 10)
        resident = int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) >> 10
        print(json.dumps({**counts, "resident_mib": resident}), flush=True)
    await clients
    assert counts["failed"] == 0 and counts["answered"] > 0


async def run(port: int, server: subprocess.Popen[bytes], arguments: argparse.Namespace) -> None:
    while server.poll() is None:
        with suppress(OSError):
            await answer(port, [1000], 1)
            break
        await asyncio.sleep(0.1)
    for streams in arguments.streams:
        await (
            soak(port, streams, arguments.soak, server.pid) if arguments.soak else throughput(port, streams, arguments)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--llama", action="store_true")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--ban", type=int, nargs="+", default=[], help="end tokens, so that answers are equally long")
    for name, default in [
        ("--prompt-tokens", 64),
        ("--max-tokens", 128),
        ("--rounds", 2),
        ("--warmup", 1),
        ("--soak", 0),
    ]:
        parser.add_argument(name, type=int, default=default)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:split])
    random.seed(0)
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [arguments.binary, "--model" if arguments.llama else "serve", arguments.model, *sys.argv[split + 1 :]]
    with subprocess.Popen([*command, "--host", HOST, "--port", str(port)], stdout=subprocess.DEVNULL) as server:
        try:
            asyncio.run(run(port, server, arguments))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
