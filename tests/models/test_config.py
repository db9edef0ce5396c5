import pytest

from ageval.models.config import ModelConfig, merge
from ageval.models.protocol import Price

PRICE = Price(input=1, output=2)
OWN = {"api_key": "k", "extra_headers": {"x-key": "k"}}
BASE = {"name": "openai/a", "temperature": 0, "price": PRICE, **OWN}


@pytest.mark.parametrize(
    ("base", "layer", "inherited"),
    [
        (BASE, {"temperature": 1}, {"name", "price", *OWN}),
        (BASE, {"name": "a"}, {"temperature", "price", *OWN}),
        (BASE, {"name": "openai/b"}, {"temperature", *OWN}),
        (BASE, {"name": "anthropic/b"}, {"temperature"}),
        (BASE | {"name": "anthropic/a"}, {"name": "gpt-b"}, {"temperature"}),
        (BASE | {"name": "a"}, {"provider": "anthropic"}, {"name", "temperature"}),
        (BASE, {"name": "anthropic/b", "api_key": "other", "price": PRICE}, {"temperature"}),
        (BASE | {"base_url": "http://localhost:1"}, {"name": "anthropic/b"}, {"temperature", "base_url", *OWN}),
        ({"price": PRICE, **OWN}, {"name": "anthropic/b"}, {"price", *OWN}),
    ],
)
def test_a_price_stays_with_its_model_and_a_key_with_its_provider(base, layer, inherited):
    assert (
        merge(ModelConfig.of(**base), ModelConfig.of(**layer)).as_dict()
        == {key: base[key] for key in inherited} | layer
    )
