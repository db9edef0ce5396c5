"""Keys and addresses. The clouds' set-ups are only checked and never called, so that no login is looked up."""

import os
from unittest import mock

import pytest

from ageval import secrets
from ageval.models import providers
from ageval.models.config import masked
from ageval.models.live import LiveModel
from ageval.models.protocol import ModelSettings, Request
from ageval.models.providers import connection_for, key_problem
from ageval.transcript import Message
from tests.support.files import write_files
from tests.support.model_server import ModelServer

TOKEN = "token-0123456789abcdef"
AZURE = "https://ours.openai.azure.example"


@pytest.fixture(autouse=True)
def no_cloud_login(tmp_path):
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("AWS", "AZURE", "GOOGLE", "VERT"))
    }
    with mock.patch.dict(os.environ, kept | {"HOME": str(tmp_path)}, clear=True):
        yield


@pytest.mark.parametrize(
    ("settings", "variables", "file"),
    [
        (ModelSettings("ollama/llama3"), {}, None),
        (ModelSettings("ollama_chat/llama3"), {}, None),
        (ModelSettings("openai/m", "http://192.168.1.20:8000/v1"), {}, None),
        (ModelSettings("openai/m", "http://100.100.1.2:8000/v1"), {}, None),
        (ModelSettings("openai/m", "http://0.0.0.0:8000/v1"), {}, None),
        (ModelSettings("anthropic/m", "http://gpu-box:8000"), {}, None),
        (ModelSettings("openai/m"), {"OPENAI_BASE_URL": "http://host.docker.internal:8000/v1"}, None),
        (ModelSettings("bedrock/m"), {}, ".aws/credentials"),
        (ModelSettings("bedrock/m"), {}, ".aws/config"),
        (ModelSettings("bedrock/m"), {"AWS_BEARER_TOKEN_BEDROCK": TOKEN}, None),
        (ModelSettings("bedrock/m"), {"AWS_EC2_METADATA_DISABLED": "false"}, None),
        (ModelSettings("bedrock/m", variables={"AWS_BEARER_TOKEN_BEDROCK": TOKEN}), {}, None),
        (ModelSettings("bedrock/m", options={"aws_profile_name": "work"}), {}, None),
        (ModelSettings("vertex_ai/m", options={"vertex_project": "p"}), {}, None),
        (ModelSettings("vertex_ai/m"), {"GOOGLE_APPLICATION_CREDENTIALS": "/key.json"}, None),
        (ModelSettings("vertex_ai/m"), {}, ".config/gcloud/application_default_credentials.json"),
        (ModelSettings("azure/m", AZURE), {"AZURE_AD_TOKEN": TOKEN}, None),
        (ModelSettings("azure/m", AZURE, options={"azure_ad_token": TOKEN}), {}, None),
        (ModelSettings("azure/m"), {"AZURE_API_BASE": AZURE, "AZURE_API_KEY": TOKEN}, None),
        (ModelSettings("azure/m"), {"AZURE_OPENAI_ENDPOINT": AZURE, "AZURE_CLIENT_ID": "c"}, None),
    ],
)
def test_a_valid_set_up_is_accepted(settings, variables, file, tmp_path, monkeypatch):
    monkeypatch.setattr(providers, "_is_installed", lambda _: True)
    os.environ.update(variables)
    write_files(tmp_path, {file: "made up"} if file else {})
    assert key_problem(settings) is None


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (ModelSettings("openai/m", "https://models.example.com/v1"), "to any text, if the server needs no key"),
        (ModelSettings("bedrock/m"), "aws configure"),
        (ModelSettings("vertex_ai/m"), "gcloud auth"),
        (ModelSettings("vertex_ai/m", options={"vertex_project": "p"}), "pip install '.[vertex]'"),
        (ModelSettings("azure/m", variables={"AZURE_API_KEY": TOKEN}), "AZURE_API_BASE"),
        (ModelSettings("azure/m", AZURE), "AZURE_AD_TOKEN"),
    ],
)
def test_a_set_up_that_lacks_something_is_told_what(settings, words, monkeypatch):
    monkeypatch.setattr(providers, "_is_installed", lambda _: False)
    assert words in key_problem(settings).fix


def test_a_keyless_server_on_the_network_gets_a_placeholder():
    assert connection_for(ModelSettings("openai/m", "http://10.0.0.5/v1"))["api_key"] == providers.NO_KEY


@pytest.mark.parametrize("in_dotenv", [False, True])
@pytest.mark.parametrize(
    ("model", "variable"), [("anthropic/m", "ANTHROPIC_AUTH_TOKEN"), ("azure/m", "AZURE_AD_TOKEN")]
)
async def test_a_token_is_sent_as_a_bearer_and_masked(model, variable, in_dotenv):
    dotenv = {}
    (dotenv if in_dotenv else os.environ)[variable] = TOKEN
    with ModelServer(["Fine."]) as server:
        settings = ModelSettings(model, server.origin, variables=dotenv, max_retries=0)
        await LiveModel().complete(Request(settings, "solver", [Message(role="user", content="Go.")]))
    (sent,) = server.requests
    assert sent.headers["authorization"] == f"Bearer {TOKEN}"
    assert "api-key" not in sent.headers
    assert sent.body.keys() <= {"model", "messages", "max_tokens", "stream"}
    assert secrets.redact(TOKEN) == secrets.MASK


def test_a_service_accounts_key_is_masked_and_its_path_is_not():
    assert masked({"vertex_credentials": '{"private_key": "abc"}'}) == {"vertex_credentials": secrets.MASK}
    assert masked({"vertex_credentials": "key.json"}) == {"vertex_credentials": "key.json"}
