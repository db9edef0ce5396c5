"""What the agent's shell keeps, in every built-in environment."""

import asyncio

import pytest

from ageval.environments.commands import run
from ageval.environments.protocol import Command, EnvironmentSpec, start_environment
from ageval.environments.shell import Shell, ShellDied, ShellTimeout
from tests.support.attempts import EVERYWHERE

# The job writes to the shell's own output, so it would die of a closed pipe if that were replaced.
SERVER = 'while :; do echo "log\'s line"; sleep 0.05; done & echo $! > ~/server'
SERVER_RUNS = "sleep 0.15; kill -0 $(cat ~/server)"
STATE = "x=1; declare -A m=([a]='b c'); f() { echo $x ${m[a]} ${PWD##*/}; }; mkdir sub; cd sub"


@pytest.fixture(params=EVERYWHERE)
async def environment(request):
    environment = await start_environment(EnvironmentSpec(request.param))
    yield environment
    await environment.close()


@pytest.fixture
async def shell(environment):
    shell = Shell(environment, merges_output=True)
    await shell.run(STATE)
    yield shell
    await shell.close()


async def said(shell, command):
    done = await shell.run(command, timeout=60)
    return done.stdout, done.exit_code


async def test_a_timeout_ends_only_its_own_command(shell):
    await shell.run("sleep 300 & server=$!; echo 'sleep 300; touch late' > script")
    for hanging in (
        "sleep 300 & echo $! > child; sleep 300",
        "while :; do :; done",
        "g() { while true; do sleep 300; done; touch late; }; for i in 1 2; do g; done",
        "y=$(sleep 300)",
        ". ./script",
        "sleep 300 | cat || touch late",
        "wait",
    ):
        with pytest.raises(ShellTimeout) as stopped:
            await shell.run(f"echo so far; {hanging}; touch late\ntouch late", timeout=0.4)
        assert (stopped.value.completed.stdout, stopped.value.kept_state) == ("so far\n", True), hanging
    assert await said(shell, "f; ls; [ $(jobs -rp) = $server ]") == ("1 b c sub\nchild\nscript\n", 0)
    assert (await shell.run("kill -0 $(cat child)")).exit_code == 1


async def test_a_cancelled_call_ends_only_its_own_command(shell):
    await shell.run("sleep 300 & server=$!")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(shell.run("sleep 300; x=2"), 0.2)
    assert await said(shell, "f; kill -0 $server") == ("1 b c sub\n", 0)


async def test_set_e_ends_the_call_and_not_the_shell(shell):
    await shell.run("me=$$; set -e; trap 'echo bye' EXIT")
    assert await said(shell, "test -f nope && echo yes") == ("", 1)
    assert await said(shell, "g() { (exit 4); echo no; }; echo one; g\necho no") == ("one\n", 4)
    assert await said(shell, "(false; echo no); echo no") == ("", 1)
    assert await said(shell, "g | cat; false || echo handled") == ("handled\n", 0)
    assert await said(shell, "set +e; false; f; [ $me = $$ ]") == ("1 b c sub\n", 0)


async def test_an_error_that_ends_bash_keeps_the_state_and_the_servers(shell):
    await shell.run(SERVER)
    for fatal in ("echo $(", "echo ${nope:?}", "set -euo pipefail; { echo $nope; } > out", "trap : ERR; false"):
        assert (await shell.run(f"x=$((x + 1))\n{fatal}\ntouch late")).exit_code in (1, 2), fatal
    text, code = await said(shell, f"{SERVER_RUNS}; [[ -o pipefail && -o errexit && ! -s out && ! -e late ]] && f")
    assert (text.replace("log's line\n", ""), code) == ("5 b c sub\n", 0)


async def test_servers_outlast_exit_and_a_shell_that_cannot_be_interrupted(shell):
    await shell.run(SERVER)
    with pytest.raises(ShellDied) as died:
        await shell.run("(exit 5); exit")
    assert died.value.completed.exit_code == 5
    with pytest.raises(ShellTimeout) as stopped:
        await shell.run("exec sleep 300", timeout=0.1)
    assert not stopped.value.kept_state
    assert (await shell.run(f'{SERVER_RUNS} && [ -z "$x" ]')).exit_code == 0


async def test_a_removed_workspace_does_not_take_the_shell(shell):
    assert await said(shell, 'rm -r "$PWD"; mkdir "$PWD"') == ("", 0)
    assert await said(shell, "touch new; ls") == ("new\n", 0)
    with pytest.raises(ShellDied):
        await shell.run('cd /; rm -rf "$AGEVAL_WORKSPACE"; exit')
    assert await said(shell, 'touch back; ls "$AGEVAL_WORKSPACE"') == ("back\n", 0)


async def test_output_keeps_its_order(shell):
    python = "python3 -c 'import sys; print(4); print(5, file=sys.stderr); print(6)'"
    assert await said(shell, f"echo 1; echo 2 >&2; echo 3; {python}") == ("1\n2\n3\n4\n5\n6\n", 0)
    await shell.run("exec >/dev/null 2>&1")
    assert await said(shell, "echo seen >&2") == ("seen\n", 0)


async def test_a_server_that_logs_outlasts_the_closed_shell(environment):
    shell = Shell(environment)
    await shell.run("(until [ -e go ]; do sleep 0.02; done; seq 100000 && seq 100000 >&2 && touch logged) &")
    await shell.close()
    waited = await run(
        environment, Command(["sh", "-c", "touch go; until [ -e logged ]; do sleep 0.02; done"]), timeout=60
    )
    assert waited.exit_code == 0
