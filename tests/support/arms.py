"""A plugin and a model for tests of several arms."""

from tests.support.plugins import plugin, script, step

DOLLAR_A_CALL = "10000,0"
"""The test server counts 100 input tokens for each call."""
GREETS = step("assistant_contains: Hi", head="context: {}\nresponse_script: hi.yaml\n")


def greeters(root, names="a"):
    """A plugin with a case of each name, which passes if the model says Hi."""
    cases = {f"__evals__/cases/{name}.yaml": GREETS for name in names}
    return plugin(root, None, cases | {"__evals__/hi.yaml": script("Hi")})


def greets_if_good(request):
    return "Hi" if request.body["model"] == "good" else "No"


def live(server):
    return "--model", "openai/good", "--base-url", server.url
