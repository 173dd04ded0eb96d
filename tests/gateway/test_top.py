"""`kvferry top`, in front of a real gateway."""

import asyncio
import io
import os
import pty
import re
import signal

import pytest
from msgspec.structs import replace
from rich.console import Console

from benchmarks.servers import KVFERRY
from kvferry.top.reading import Gateway
from kvferry.top.view import view
from kvferry_protocol.errors import SetupError
from tests.gateway.waiting import until


async def read(url, key=None):
    return await asyncio.to_thread(Gateway(url, key).read)


def draw(*readings):
    console = Console(file=io.StringIO(), width=80)
    console.print(view("URL", readings))
    return console.file.getvalue()


def row(text, name):
    return next(line for line in text.splitlines() if line.startswith(name)).removeprefix(name).split()


async def start_top(*arguments, env=None, **streams):
    return await asyncio.create_subprocess_exec(*KVFERRY, "top", *arguments, env=os.environ | (env or {}), **streams)


async def test_without_a_terminal_it_prints_one_view(start_gateway, decode):
    gateway = await start_gateway(decode, api_key=["key"])
    await gateway.complete(list(range(20)), {"Authorization": "Bearer key"}, max_tokens=5)
    url = f"127.0.0.1:{gateway.port}/v1/"
    top = await start_top(url, "--interval", "0.1", env={"KVFERRY_API_KEY": "key\n"}, stdout=asyncio.subprocess.PIPE)
    text = (await top.communicate())[0].decode()
    assert top.returncode == 0
    assert f"smol at http://127.0.0.1:{gateway.port}" in text and "0 prefill, 1 decode" in text
    assert row(text, decode.id)
    assert re.search(r"\(you\) +1 +0 +20 +0% +5", text)


async def test_rates_are_differences_and_never_span_a_restart(start_gateway, start_worker):
    decode = await start_worker("decode", page_bytes=[16], capacity_bytes={"device": 2**30, "host": 2**30, "disk": 0})
    before = await read(f"127.0.0.1:{(await start_gateway(decode)).port}")
    busy = replace(
        before.workers[0],
        running=3,
        prompt_tokens_computed=4000,
        generation_tokens=100,
        kv_bytes_received=2**21,
        cached_bytes={"device": 2**29},
        prompt_tokens_by_source={"disk": 12000, "computed": 4000},
        fetch_failures_by_reason={"timeout": 2},
    )
    totals = replace(before.gateway, first_tokens=4, first_token_seconds=1.0)
    after = replace(before, workers=[busy], gateway=totals, taken=before.taken + 2)
    text = draw(before, after)
    assert row(text, decode.id) == ["3", "0", "0", "2,000", "50", "1MiB", "50%", "0%", "-"]
    assert "first token 250.0 ms" in text and "disk 75%" in text and "timeout 2" in text

    text = draw(before, replace(after, workers=[replace(busy, id="new")], gateway=replace(totals, id="new")))
    assert row(text, "new")[3:6] == ["-"] * 3
    assert "first token -" in text


async def test_a_draining_worker_is_marked(start_gateway, decode):
    reading = await read(f"127.0.0.1:{(await start_gateway(decode)).port}")
    assert "draining" not in draw(reading)
    text = draw(replace(reading, workers=[replace(reading.workers[0], draining=True)]))
    assert "1 decode, 1 of them draining" in text and re.search(rf"{decode.id} .*\ndraining", text)


async def test_text_from_the_server_is_neither_markup_nor_terminal_codes(start_gateway, decode):
    name = "[/bold]:smile:\x1b[2J\x9b\n"
    reading = await read(f"127.0.0.1:{(await start_gateway(decode, served_model_name=name + 'x')).port}")
    tenants = {name: reading.gateway.tenants["anonymous"]}
    workers = [replace(reading.workers[0], id=name)]
    text = draw(replace(reading, workers=workers, gateway=replace(reading.gateway, tenants=tenants)))
    assert text.count("[/bold]:smile:?[2J??") == 3


async def test_errors_name_the_cause(start_gateway, decode):
    url = f"http://127.0.0.1:{(await start_gateway(decode, api_key=['key'])).port}"
    for address, key, cause in (
        (url, None, "needs a key; give one with --api-key"),
        (url, "wrong", "refused the key"),
        (url, "two\nlines", "line break"),
        (f"{url}/elsewhere", "key", "status 404"),
        (url.replace("http", "https"), "key", "cannot reach https://"),
        (url.replace("http", "ftp"), "key", "URL must look like"),
        (url.replace("//", "//user:password@"), None, "URL must look like"),
        ("127.0.0.1:port", None, "URL must look like"),
    ):
        with pytest.raises(SetupError, match=cause) as caught:
            await read(address, key)
        assert "password" not in str(caught.value)


async def test_in_a_terminal_it_outlasts_the_gateway_and_ends_on_ctrl_c(gateway):
    reply = (await gateway.http.get("/fleet")).content

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + reply)
        writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    screen, (ours, theirs), loop = bytearray(), pty.openpty(), asyncio.get_running_loop()
    loop.add_reader(ours, lambda: screen.extend(os.read(ours, 2**16)))
    env = {"TERM": "xterm", "COLUMNS": "200", "LINES": "24"}
    top = await start_top(f"127.0.0.1:{port}", "--interval", "0.1", env=env, stdout=theirs)
    try:
        await until(lambda: b"smol" in screen)
        reply = b"<html>"
        await until(lambda: b"is not a kvferry gateway" in screen)
        server.close()
        await until(lambda: b"Connection refused; trying again" in screen)
        reply = (await gateway.http.get("/fleet")).content.replace(b"smol", b"reborn")
        server = await asyncio.start_server(answer, "127.0.0.1", port)
        await until(lambda: b"reborn" in screen)
    finally:
        top.send_signal(signal.SIGINT)
        await top.wait()
        server.close()
        loop.remove_reader(ours)
        os.close(ours)
        os.close(theirs)
    assert top.returncode == 0
