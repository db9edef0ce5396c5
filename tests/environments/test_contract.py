"""The promises of the environment protocol, which every environment keeps."""

import asyncio
import os

import pytest

from ageval.environments.commands import Shell, ShellDied, ShellTimeout, read_file, run
from ageval.environments.protocol import Command, EnvironmentSpec
from ageval.environments.start import start_environment
from ageval.files import Entry, tree_digest, walk
from tests.support.attempts import EVERYWHERE

# The image's own entrypoint leaves no console, so that every promise is also kept through the engine's API alone.
WITHOUT_CONSOLE = pytest.param("docker as built", marks=pytest.mark.docker)


@pytest.fixture(params=[*EVERYWHERE, WITHOUT_CONSOLE])
async def env(request):
    kind, _, keep_image_defaults = request.param.partition(" ")
    more = {"keep_image_defaults": True, "user": None, "workdir": "/work"} if keep_image_defaults else {}
    started = await start_environment(EnvironmentSpec(kind, variables={"GIVEN": "a b"}, **more))
    yield started
    await started.close()
    await started.close()


def sh(script, **settings):
    return Command(["sh", "-c", script], **settings)


async def test_commands_give_results_not_exceptions(env):
    for needs_eof in (True, False):
        failed = await run(env, sh("echo out; echo oops >&2; exit 3", needs_eof=needs_eof))
        assert (failed.exit_code, failed.stdout, failed.stderr) == (3, "out\n", "oops\n")
        assert (await run(env, Command(["no-such-program"], needs_eof=needs_eof))).exit_code == 127
        assert (await run(env, Command(["true"], cwd="/no/such/folder", needs_eof=needs_eof))).exit_code == 126
        assert (await run(env, sh("kill -9 $$", needs_eof=needs_eof))).exit_code == 137


async def test_a_command_gets_its_words_variables_folder_and_input_and_no_key(env, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-on-the-host")
    word = 'it\'s "two"\nlines $HOME `x` 数据 \\n'
    for needs_eof in (True, False):
        argv = ["sh", "-c", 'printf "%s|" "$1" "$OWN" "$GIVEN" "$OPENAI_API_KEY" "$PWD"', "sh", word]
        ran = await run(env, Command(argv, variables={"OWN": word}, needs_eof=needs_eof))
        assert ran.stdout == f"{word}|{word}|a b||{env.layout.workspace}|"
    assert (await run(env, Command(["wc", "-c"]), stdin=b"\0" * 3_000_000)).stdout.strip() == "3000000"


async def test_a_timeout_keeps_the_output_and_ends_the_children(env):
    ran = await run(env, sh("echo so far; (sleep 1; touch late) & sleep 100"), timeout=0.5)
    assert (ran.timed_out, ran.exit_code) == (True, 124)
    assert ran.stdout in ("so far\n", "")
    await asyncio.sleep(1.2)
    assert (await run(env, sh("ls"))).stdout == ""


async def test_f17_a_flood_keeps_head_and_tail_and_says_how_much_was_cut(env):
    ran = await run(env, sh(r"printf 'first\377'; head -c 20000000 /dev/zero; printf last", needs_eof=False))
    assert (ran.exit_code, ran.truncated) == (0, True)
    assert ran.stdout.startswith("first\ufffd")
    assert ran.stdout.endswith("last")
    assert f"{20_000_010 - (256 << 10):,} bytes cut" in ran.stdout


async def test_files_go_in_and_come_back_the_same_and_belong_to_the_user(env, tmp_path):
    entries = [
        Entry("a", "folder"),
        Entry("a/link", "link", target="../run.sh"),
        Entry("a/数据 😀.bin", "file", os.urandom(1_500_000)),
        Entry("empty", "folder"),
        Entry("run.sh", "file", b"echo ran", executable=True),
    ]
    folder = f"{env.layout.workspace}/new/deeper"
    await env.put(entries, folder)
    assert await env.get(folder, tmp_path / "quick") == []
    assert (await run(env, sh("touch a/* empty . .. && ./run.sh", cwd=folder))).stdout == "ran\n"
    assert await env.get(folder, tmp_path / "slow") == []
    assert tree_digest(walk(tmp_path / "quick")) == tree_digest(walk(tmp_path / "slow")) == tree_digest(entries)
    assert await read_file(env, "new/deeper/run.sh") == b"echo ran"
    assert [await read_file(env, path) for path in ("absent", "new", "new/deeper/run.sh/x")] == [None] * 3


async def test_u9_links_out_pipes_and_oversized_outputs_are_refused(env, tmp_path, monkeypatch):
    await run(env, sh("echo x > plain; ln plain hard; ln -s /etc/passwd out; ln -s .. up; mkfifo pipe"))
    await env.stop_processes()
    refused = await env.get(env.layout.workspace, tmp_path / "copy")
    assert sorted(each.path for each in refused) == ["out", "pipe", "up"]
    assert {path.name: path.read_text() for path in (tmp_path / "copy").iterdir()} == {"plain": "x\n", "hard": "x\n"}
    assert [await read_file(env, name) for name in ("out", "pipe")] == [None, None]

    monkeypatch.setenv("AGEVAL_MAX_OUTPUT_MB", "1")
    await run(env, sh("truncate -s 20M sparse"))
    await env.stop_processes()
    (whole,) = await env.get(env.layout.workspace, tmp_path / "large")
    assert (whole.path, whole.reason) == ("", "holds more than 1 MiB or 100,000 files")
    assert not (tmp_path / "large").exists()


async def test_f19_stopping_ends_even_a_process_that_left_its_session(env):
    shell = Shell(env)
    await shell.run("setsid sh -c 'while :; do echo . >> beat; sleep 0.02; done' >/dev/null 2>&1 &")
    await shell.run("until [ -s beat ]; do sleep 0.02; done")
    await shell.close()
    await env.stop_processes()
    beats = await read_file(env, "beat")
    await asyncio.sleep(0.3)
    assert beats
    assert await read_file(env, "beat") == beats


async def test_the_shell_lasts_and_survives_what_an_agent_types(env):
    shell = Shell(env, prelude="greeting=hello")
    await shell.run("mkdir sub; cd sub; x=1; f() { echo $greeting $x; }")
    assert (await shell.run("f; basename $PWD; printf unended")).stdout == "hello 1\nsub\nunended"
    assert (await shell.run("echo 'unclosed")).exit_code == 2
    assert (await shell.run("cat; read line")).exit_code == 1
    assert (await shell.run("sleep 100 & echo back")).stdout == "back\n"
    assert (await shell.run("cat <<END\n" + "long line\n" * 3000 + "END")).stdout == "long line\n" * 3000
    assert (await shell.run("exec >/dev/null 2>&1; printf() { :; }; false")).exit_code == 1
    with pytest.raises(ShellDied) as died:
        await shell.run("kill %1; exit 7")
    assert died.value.completed.exit_code == 7
    assert (await shell.run("echo $greeting $x")).stdout == "hello\n"
    with pytest.raises(ShellTimeout):
        await shell.run("yes", timeout=0.3)
    assert (await shell.run("ls")).stdout == "sub\n"
    await shell.close()
