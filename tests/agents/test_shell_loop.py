from ageval.agents.builtin import SHELL_LOOP
from ageval.agents.protocol import AgentContext, Options, Turn
from ageval.environments.protocol import EnvironmentSpec, start_environment
from ageval.models.protocol import ModelSettings
from ageval.models.scripted import ScriptedModel, load_script
from ageval.transcript import Transcript
from tests.support.plugins import bash, calls, script


async def test_one_shell_serves_every_turn_and_a_call_may_shorten_its_limit(tmp_path):
    hurried = calls(("bash", {"command": "echo begun; sleep 30", "timeout_seconds": 0.2}))
    (tmp_path / "script.yaml").write_text(script(bash("n=4"), "Set.", bash("echo $n; (exit 3)"), hurried, "Done."))
    environment, transcript = await start_environment(EnvironmentSpec("local")), Transcript()
    model = ScriptedModel(load_script(tmp_path / "script.yaml"))
    agent = SHELL_LOOP.make(AgentContext("solver", environment, model, ModelSettings("any"), transcript), Options())
    turn = Turn(transcript.begin("solver"))
    try:
        await agent.take_turn(turn)
        await agent.take_turn(turn)
    finally:
        await agent.close()
        await environment.close()
    _, echoed, stopped = (message for message in transcript.messages if message.role == "tool")
    assert echoed.text == "4\n[exit code 3]"
    assert stopped.result["error"]["code"] == "BASH_TIMEOUT"
