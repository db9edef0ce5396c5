"""Each feature behaves the same on a dataset's task, a Harbor task and a plugin's case.

These tests use only the commands and the names that `ageval` exports, so they hold across any change inside it.
"""

import pytest

import ageval as api
from tests.parity.support import (
    INSTRUCTION,
    SOLUTION,
    Dataset,
    Plugin,
    model_flags,
    on_sources,
    profiles,
    solve,
    statuses,
    write,
)
from tests.support.commands import ageval
from tests.support.model_server import Fault, ModelServer

TAKE_AGEVAL_RUN = ("dataset", "harbor", "plugin")
PHASES = ["environment", "run", "collect", "evaluate"]

# Python imports these at start-up, as `sitecustomize`, in the process of the command under test.
FAILING_REMOVAL = {
    "local": """
        import os

        real_unlink = os.unlink

        def unlink(path, **keywords):
            if os.path.basename(path) == "undeletable":
                raise OSError(16, "the disk is busy", str(path))
            real_unlink(path, **keywords)

        os.unlink = unlink
        """,
    # The container is removed before the failure is reported, so that the test leaves none behind.
    "docker": """
        import docker

        real_remove = docker.APIClient.remove_container

        def remove_container(*arguments, **keywords):
            real_remove(*arguments, **keywords)
            raise docker.errors.APIError("500 Server Error", explanation="the disk is busy")

        docker.APIClient.remove_container = remove_container
        """,
}


def tool_results(run):
    (result,) = run.results()
    return [message.text for message in run.details(result).transcript.messages if message.role == "tool"]


def attempt_ids(run):
    return {result.number: result.id for result in run.results()}


@on_sources()
def test_a_right_answer_passes_a_wrong_one_fails_and_the_runs_can_be_shown_and_compared(source):
    done = source.run_scripted()
    assert done.code == 0, done.stderr
    right = api.open_run()
    source.set_scripted_command("echo 7 > answer.txt")
    done = source.run_scripted()
    assert done.code == 1, done.stderr
    wrong = api.open_run()

    for run, status, score in ((right, "PASS", 1), (wrong, "FAIL", 0)):
        assert (run.header.source.kind, run.header.status, run.header.warnings) == (source.kind, "finished", ())
        (result,) = run.results()
        assert (result.task_id, result.status, result.score, result.error) == (source.task_id, status, score, None)
        assert result.task_digest == run.header.tasks[0].digest
        assert result.isolation.environment == source.environment

    shown = ageval("show", wrong.id, "one", "--json").json
    assert (shown["id"], shown["status"]) == (attempt_ids(wrong)[1], "FAIL")
    assert INSTRUCTION in ageval("show", wrong.id, "one").stdout
    assert ageval("show", right.id, "--json").json["passed"] == 1
    compared = ageval("compare", right.id, wrong.id, "--json")
    assert compared.code == 0, compared.stderr
    assert compared.json["verdict"] == api.compare(right, wrong).verdict


@on_sources()
def test_an_attempt_records_the_time_of_its_phases_in_order(source):
    done = source.run_scripted()
    assert done.code == 0, done.stderr
    (result,) = api.open_run().results()
    # A case has nothing to collect, and its checks run with its steps.
    required = PHASES[:2] if source.kind == "plugin" else ["environment", "run", "evaluate"]
    assert set(required) <= set(result.phases)
    assert list(result.phases) == [phase for phase in PHASES if phase in result.phases]
    assert result.phases["run"] > 0


@on_sources("harbor", "plugin")
def test_ageval_run_prints_the_same_json_keys_as_for_a_dataset(source, tmp_path):
    def keys_of(document):
        return set(document), set(document["counts"]), set(document["tasks"][0])

    done = source.run_scripted()
    assert done.code == 0, done.stderr
    assert keys_of(done.json) == keys_of(Dataset(tmp_path / "reference").run_scripted().json)


@on_sources(*TAKE_AGEVAL_RUN)
def test_the_python_interface_runs_every_source(source):
    run = api.run(source.root, environment=source.environment, response_script=source.script)
    assert (run.header.source.kind, statuses(run)) == (source.kind, ["PASS"])
    assert api.open_run(run.folder).summary.passed == 1


@on_sources()
def test_resume_makes_the_missing_attempts_and_retries_errors_only_when_asked(source):
    faults = {3: Fault(400, "a bad request"), 4: Fault(401, "a bad key")}

    def answer(request):
        return faults.get(len(server.requests)) or solve(request)

    with ModelServer(answer) as server:
        done = source.run(*model_flags(server), source.attempts_flag, 3, *source.one_at_a_time)
        assert (done.code, len(server.requests)) == (2, 4), done.stderr
        stopped = api.open_run()
        assert (stopped.header.status, statuses(stopped)) == ("stopped", ["PASS", "ERROR"])
        first_ids = attempt_ids(stopped)

        done = source.resume()
        assert (done.code, len(server.requests)) == (2, 6), done.stderr
        resumed = api.open_run()
        assert (resumed.id, resumed.header.status) == (stopped.id, "finished")
        assert statuses(resumed) == ["PASS", "ERROR", "PASS"]
        second_ids = attempt_ids(resumed)
        assert first_ids.items() < second_ids.items()

        done = source.resume("--retry-errors")
        assert (done.code, len(server.requests)) == (0, 8), done.stderr
    retried = api.open_run()
    assert (retried.id, statuses(retried)) == (stopped.id, ["PASS"] * 3)
    assert [number for number, new_id in attempt_ids(retried).items() if new_id != second_ids[number]] == [2]


@on_sources()
def test_resume_refuses_a_changed_flag_and_an_edited_task(source, tmp_path):
    # --model replaces the script of a profile or a case. Beside --response-script it would change nothing.
    write(tmp_path, {"mine.yaml": profiles(response_script=str(source.script))})
    done = source.run() if source.kind == "plugin" else source.run("--profiles", "mine.yaml")
    assert done.code == 0, done.stderr
    before = api.open_run()
    first_ids = attempt_ids(before)
    assert source.resume().code == 0

    with ModelServer(solve) as server:
        refused = source.resume(*model_flags(server))
    assert (refused.code, server.requests) == (2, []), refused.stderr
    assert "model" in refused.stderr
    assert source.resume(source.attempts_flag, 2).code == 2
    source.expect(43)
    refused = source.resume()
    assert refused.code == 2
    assert "changed" in refused.stderr

    after = api.open_run()
    assert (after.id, after.header.status, attempt_ids(after)) == (before.id, "finished", first_ids)
    assert after.header.tasks == before.header.tasks


@on_sources()
def test_regrade_scores_the_stored_work_with_todays_grader(source):
    source.set_scripted_command("echo 43 > answer.txt; cat /proc/sys/kernel/random/uuid")
    done = source.run_scripted()
    assert done.code == 1, done.stderr
    original = api.open_run()

    same = ageval("regrade", original.id, "--json")
    assert (same.code, same.json["differences"]) == (1, []), same.stderr
    source.expect(43)
    changed = ageval("regrade", original.id, "--json")
    assert (changed.code, len(changed.json["differences"])) == (0, 1), changed.stderr

    regraded = api.open_run()
    assert (regraded.header.origin.kind, regraded.header.origin.run_id) == ("regrade", original.id)
    assert (statuses(api.open_run(original.id)), statuses(regraded)) == (["FAIL"], ["PASS"])
    assert regraded.header.tasks[0].digest != original.header.tasks[0].digest
    assert tool_results(regraded) == tool_results(original), "the agent's command ran again"


@on_sources()
def test_replay_acts_again_from_the_recorded_replies(source):
    done = source.run_scripted()
    assert done.code == 0, done.stderr
    original = api.open_run()
    source.set_scripted_command("echo 43 > answer.txt")

    same = ageval("replay", original.id, "--json")
    assert (same.code, same.json["differences"]) == (0, []), same.stderr
    replayed = api.open_run()
    assert (replayed.header.origin.kind, replayed.header.origin.run_id) == ("replay", original.id)
    assert statuses(replayed) == ["PASS"]

    source.expect(43)
    changed = ageval("replay", original.id, "--json")
    assert (changed.code, len(changed.json["differences"])) == (1, 1), changed.stderr
    assert statuses(api.open_run()) == ["FAIL"]


@on_sources()
def test_a_failed_clean_up_keeps_the_attempts_and_is_a_stored_warning(source, tmp_path):
    write(tmp_path, {"patch/sitecustomize.py": FAILING_REMOVAL[source.environment]})
    (tmp_path / "scratch").mkdir()
    source.set_scripted_command(f'{SOLUTION}; echo > "$HOME/undeletable"')
    variables = {"PYTHONPATH": str(tmp_path / "patch"), "TMPDIR": str(tmp_path / "scratch")}

    done = source.run_scripted(source.attempts_flag, 2, *source.one_at_a_time, env=variables)
    assert done.code == 0, done.stderr
    run = api.open_run()
    assert (run.header.status, statuses(run)) == ("finished", ["PASS", "PASS"])
    assert "the disk is busy" in done.stderr
    assert any("the disk is busy" in warning for warning in run.header.warnings)


@on_sources()
def test_a_warning_from_loading_is_shown_once_and_stored(source):
    source.add_harmless_mistake()
    done = source.run_scripted(source.attempts_flag, 2)
    assert done.code == 0, done.stderr
    assert done.stderr.count(source.warning) == 1, done.stderr
    assert [source.warning in warning for warning in api.open_run().header.warnings] == [True]


@on_sources()
def test_an_edit_during_the_run_stops_it_and_names_the_file(source):
    def edit_and_answer(request):
        if len(server.requests) == 3:
            source.expect(4300)
        return solve(request)

    with ModelServer(edit_and_answer) as server:
        done = source.run(*model_flags(server), source.attempts_flag, 3, *source.one_at_a_time)
    assert (done.code, len(server.requests)) == (2, 4), done.stderr
    run = api.open_run()
    assert (run.header.status, statuses(run)) == ("stopped", ["PASS"])
    assert f"{source.grader} changed during the run" in run.header.stop_reason
    assert source.grader in done.stderr


@on_sources()
@pytest.mark.parametrize(("agent", "code", "status"), [("nop", 1, "FAIL"), ("oracle", 0, "PASS")])
def test_nop_fails_and_the_oracle_passes(source, agent, code, status):
    done = source.run("--agent", agent)
    assert done.code == code, done.stderr
    run = api.open_run()
    assert (run.header.tasks[0].setup.agent, statuses(run)) == (agent, [status])


@on_sources()
def test_a_profile_chooses_the_model_its_address_and_its_key(source, tmp_path):
    with ModelServer(solve) as server:
        write(tmp_path, {"mine.yaml": profiles(model="openai/mine", base_url=server.url, api_key="${MY_KEY}")})
        done = source.run("--profiles", "mine.yaml", env={"MY_KEY": "sk-made-up-for-the-profile"})
    assert done.code == 0, done.stderr
    sent = [(request.body["model"], request.key) for request in server.requests]
    assert sent == [("mine", "sk-made-up-for-the-profile")] * 2
    run = api.open_run()
    assert (run.header.tasks[0].setup.model, run.header.tasks[0].setup.scripted) == ("openai/mine", False)
    assert "sk-made-up-for-the-profile" not in run.header.model_dump_json()


@on_sources()
def test_a_profile_chooses_a_command_as_the_agent(source, tmp_path):
    command = "grep -o 'Write 42' | cut -d ' ' -f 2 > answer.txt; echo Said by the command."
    write(tmp_path, {"mine.yaml": profiles(executor="command", options={"command": command})})
    done = source.run("--profiles", "mine.yaml")
    assert done.code == 0, done.stderr
    run = api.open_run()
    (result,) = run.results()
    assert (run.header.tasks[0].setup.agent, result.status) == ("command", "PASS")
    assert run.details(result).transcript.messages[-1].text == "Said by the command."


@on_sources("dataset", "plugin")
@pytest.mark.parametrize(
    "environment",
    [pytest.param("bubblewrap", marks=pytest.mark.bubblewrap), pytest.param("docker", marks=pytest.mark.docker)],
)
def test_the_environment_flag_chooses_where_commands_run(source, environment):
    source.environment = environment
    done = source.run_scripted()
    assert done.code == 0, done.stderr
    run = api.open_run()
    (result,) = run.results()
    assert (run.header.tasks[0].setup.environment, result.isolation.environment) == (environment, environment)


@on_sources(*TAKE_AGEVAL_RUN)
def test_an_unknown_environment_is_refused(source, tmp_path):
    source.environment = "dokcer"
    done = source.run_scripted()
    assert done.code == 2
    assert "dokcer" in done.stderr
    assert not list(tmp_path.glob("runs/*"))


@on_sources(*TAKE_AGEVAL_RUN)
def test_probe_checks_the_run_but_calls_no_model_and_stores_nothing(source, tmp_path):
    with ModelServer(solve) as server:
        ready = source.run("--probe", "-k", 3, *model_flags(server))
        unknown_task = source.run("--probe", "--task", "absent", *model_flags(server))
    assert ready.code == 0, ready.stderr
    facts = {name: ready.json[name] for name in ("ok", "tasks", "attempts", "environment", "models")}
    assert facts == {
        "ok": True,
        "tasks": 1,
        "attempts": 3,
        "environment": source.environment,
        "models": ["openai/first"],
    }
    assert unknown_task.code == 2
    assert "absent" in unknown_task.stderr
    assert (server.requests, list(tmp_path.glob("runs/*"))) == ([], [])


@on_sources()
def test_each_of_several_attempts_starts_in_a_new_workspace(source):
    source.set_scripted_command(f"if [ -e seen ]; then echo 7 > answer.txt; else touch seen; {SOLUTION}; fi")
    done = source.run_scripted(source.attempts_flag, 2, *source.one_at_a_time)
    assert done.code == 0, done.stderr
    run = api.open_run()
    assert (run.header.planned, sorted(attempt_ids(run)), statuses(run)) == (2, [1, 2], ["PASS", "PASS"])


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        pytest.param("__evals__/cases/one-more.yaml", ["one-more"], id="key"),
        pytest.param("*/one*.yaml", ["one", "one-more"], id="glob"),
        pytest.param("one", ["one"], id="stem"),
    ],
)
def test_the_task_flag_chooses_a_case_by_key_glob_or_file_stem(tmp_path, pattern, chosen):
    plugin = Plugin(tmp_path)
    plugin.write_case(name="one-more")
    plugin.write_case(name="two")
    done = plugin.run_scripted("--task", pattern)
    assert done.code == 0, done.stderr
    assert {result.task_id for result in api.open_run().results()} == {
        f"__evals__/cases/{name}.yaml" for name in chosen
    }
