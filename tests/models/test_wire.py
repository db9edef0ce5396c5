import pytest

from ageval.models.config import model_id
from ageval.models.wire import to_wire
from ageval.transcript import Message

TEXT = {"type": "text", "text": "Look. \n"}


def sent(*parts):
    return to_wire(Message(role="user", content=list(parts)))["content"]


def attached(path, kind="input_image", delivery="file_path_inline"):
    return {"type": kind, "fixture": str(path), "media_type": "image/png", "delivery": delivery}


def test_paths_join_the_first_text():
    assert sent(attached("/a.png"), TEXT, attached("/b.png")) == "Look.\nFiles:\n- /a.png\n- /b.png"


def test_contents_go_as_data_and_paths_keep_their_place(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"PNG")
    parts = [attached(path, delivery="file_content"), attached("/b"), attached(path, "input_file", "file_content")]
    assert sent(*parts) == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5H"}},
        {"type": "text", "text": "Files:\n- /b"},
        {"type": "file", "file": {"file_data": "data:image/png;base64,UE5H"}},
    ]


@pytest.mark.parametrize(
    ("name", "provider", "variables", "expected"),
    [
        ("gpt-5", None, {}, "openai/gpt-5"),
        ("gemini/pro", None, {"OR_API_KEY": "k"}, "gemini/pro"),
        ("groq/llama", "groq", {"YAMA_MODEL_PROVIDER": "xai"}, "groq/llama"),
        ("meta/llama", None, {"YAMA_MODEL_PROVIDER": "groq"}, "groq/meta/llama"),
        ("o3", None, {"OPENROUTER_API_KEY": "k"}, "openrouter/openai/o3"),
        ("auto", None, {"OR_API_KEY": "k"}, "openrouter/auto"),
        ("o3", None, {"OPENROUTER_API_KEY": "k", "OPENAI_API_KEY": "k"}, "openai/o3"),
    ],
)
def test_a_name_becomes_an_id_by_the_first_rule_that_applies(monkeypatch, name, provider, variables, expected):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert model_id(name, provider) == expected
