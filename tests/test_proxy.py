"""Each of our HTTP clients reaches loopback directly, though a proxy is set."""

import functools
import os
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from ageval.addresses import bypass_proxy_for_loopback
from ageval.agents.gateway.service import Gateway
from ageval.environments.commands import run
from ageval.environments.docker import engine
from ageval.errors import InputError
from ageval.models.live import LiveModel
from ageval.models.protocol import ModelSettings, Request
from ageval.sources import fetch
from ageval.sources.download import download
from ageval.transcript import Message
from tests.support.files import write_files
from tests.support.model_server import Fault, ModelServer
from tests.support.seats import scripted, seat_for


@pytest.fixture(autouse=True)
def proxy():
    with ModelServer(lambda _: Fault(502)) as server, mock.patch.dict(os.environ, no_proxy="", NO_PROXY=""):
        os.environ.update(dict.fromkeys(("http_proxy", "HTTP_PROXY", "ALL_PROXY"), server.origin))
        yield server


@pytest.fixture
def files(tmp_path):
    """A server for the files in `tmp_path`. Its `paths` are those that were asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.paths, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("model", ["openai/m", "openai/responses/m", "anthropic/m", "openrouter/a/m"])
async def test_a_model(model, host, proxy):
    with ModelServer(["Fine."]) as server:
        url = (server.origin if model == "anthropic/m" else server.url).replace("127.0.0.1", host)
        request = Request(ModelSettings(model, url, max_retries=0), "solver", [Message(role="user", content="Go.")])
        assert (await LiveModel().complete(request)).text == "Fine."
    assert not proxy.requests


def test_a_download(files, tmp_path):
    write_files(tmp_path, {"a.txt": "hello"})
    download(f"http://{files.host}/a.txt", tmp_path / "b.txt", "a")
    assert (tmp_path / "b.txt").read_text() == "hello"


def test_git(files, tmp_path):
    (tmp_path / "clone").mkdir()
    with pytest.raises(InputError, match="not found"):
        fetch._fetch_commit(tmp_path / "clone", f"http://{files.host}/none.git", "main")
    assert files.paths[0].startswith("/none.git/info/refs")


def test_docker(files, tmp_path):
    write_files(tmp_path, {"version": '{"ApiVersion": "1.41"}'})
    os.environ.update(DOCKER_HOST=f"tcp://{files.host}", DOCKER_TLS_VERIFY="", DOCKER_CERT_PATH="")
    with engine.api.__wrapped__() as client:
        assert client.api_version == "1.41"


async def test_an_outside_agent_and_its_gateway(proxy):
    code = "import os, urllib.request as u; print(u.proxy_bypass('127.0.0.1'), u.proxy_bypass('example.com'))"
    async with seat_for(scripted("Fine.")) as seat:
        gateway = Gateway(seat)
        try:
            command = await gateway.command_for([sys.executable, "-c", code], {"HTTP_PROXY": proxy.origin})
            seen = await run(seat.environment, command)
        finally:
            await gateway.close()
    assert seen.stdout.split() == ["True", "False"]


@pytest.mark.parametrize(
    ("before", "url", "after"),
    [
        ("corp.example, localhost", "http://127.0.0.2:80", "corp.example,localhost,127.0.0.1,::1,127.0.0.2"),
        ("", "http://models.example.com", "localhost,127.0.0.1,::1"),
        ("*", "http://localhost", "*"),
    ],
)
def test_the_users_own_exceptions_stay(before, url, after):
    os.environ["NO_PROXY"] = before
    for _ in range(2):
        bypass_proxy_for_loopback(url)
    assert (os.environ["no_proxy"], os.environ["NO_PROXY"]) == (after, after)
