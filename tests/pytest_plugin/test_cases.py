import pytest

# pytester forgets the modules that a run imports, and pydantic's compiled parts cannot be imported twice.
import ageval.pytest_plugin.cases  # noqa: F401
from tests.support.files import write_files


def case(check, more=""):
    return f"""
        context: {{tools: [{{builtin: bash}}]}}
        mocks: {{fs: {{backend: none}}}}
        response_script: scripts/write.yaml
        steps:
          - {{id: write, user: Write the note., assert: {{hard: [{check}]}}}}
        {more}
    """


@pytest.fixture
def run(pytester):
    files = {
        "SYSTEM.md": "Be useful.",
        "__evals__/scripts/write.yaml": """
            - tool_calls: [{name: bash, arguments: {command: "mkdir mine && echo hello > note.txt"}}]
            - content: Done.
        """,
        "__evals__/cases/good.yaml": case("{file_contains: {path: note.txt, text: hello}}, {tool_succeeded: bash}"),
        "__evals__/cases/bad.yml": case("{file_contains: {path: note.txt, text: goodbye}}"),
    }
    write_files(pytester.path / "plugin", files)
    return lambda *arguments: pytester.runpytest("-p", "no:asyncio", "-p", "no:hypothesispytest", *arguments)


def test_cases_are_collected_only_on_request(run):
    assert run().ret == pytest.ExitCode.NO_TESTS_COLLECTED
    run("plugin/__evals__/cases/good.yaml").assert_outcomes(passed=1)
    run("-o", "ageval_cases=true", "-k", "good").assert_outcomes(passed=1, deselected=1)


def test_a_failure_shows_the_check_and_the_conversation(run):
    done = run("--ageval-cases")
    done.assert_outcomes(passed=1, failed=1)
    done.stdout.fnmatch_lines(["*expected:*goodbye*", "*hello*", "  call: bash *note.txt*", "assistant: Done."])


def test_repeats_of_a_case_do_not_disturb_each_other_under_xdist(run):
    done = run("--ageval-cases", "--ageval-repeat=4", "-n2")
    done.stdout.fnmatch_lines(["*bad.yml::bad: 0 of 4 passed", "pass rate 50% (*): 4 of 8 passed"])


@pytest.mark.parametrize(("bar", "outcome"), [(0.5, "passed"), (0.75, "failed")])
def test_a_case_is_held_to_its_own_bar(run, pytester, bar, outcome):
    files = {
        "__evals__/flip.py": "def flip(arguments, context, config): return {'error': context.run_index % 2 or None}",
        "__evals__/scripts/flip.yaml": "[{tool_calls: [{name: flip}]}, {content: Done.}]",
        "__evals__/tools/flip.yaml": "{name: flip, description: Flip., parameters: {type: object, properties: {}}}",
        "__evals__/cases/flip.yaml": f"""
            context: {{tools: [{{file: tools/flip.yaml}}]}}
            mocks: {{tools: {{flip: {{handler: {{python: "flip.py:flip"}}}}}}}}
            response_script: scripts/flip.yaml
            steps: [{{id: one, user: Flip., assert: {{hard: [{{tool_succeeded: flip}}]}}}}]
            execution: {{repeat: 2}}
            outcome: {{require: {{pass_rate_gte: {bar}}}}}
        """,
    }
    write_files(pytester.path / "plugin", files)
    run("--ageval-cases", "-k", "flip.yaml").assert_outcomes(**{outcome: 1}, deselected=2)


def test_an_invalid_case_stops_the_session_before_any_case_runs(run, pytester):
    write_files(pytester.path, {"plugin/__evals__/cases/typo.yaml": case("{file_exist: note.txt}")})
    done = run("--ageval-cases")
    done.assert_outcomes(errors=1)
    done.stdout.fnmatch_lines(["*typo.yaml:5:*", "*did you mean 'file_exists'*"])


def test_a_plugin_that_yama_toml_declares_gets_its_settings(run, pytester):
    (pytester.path / "plugin/SYSTEM.md").rename(pytester.path / "plugin/PROMPT.md")
    run("--ageval-cases").stdout.fnmatch_lines(["*has no SYSTEM.md*"])
    table = '[plugins.notes]\npath = "plugin"\nsystem_prompt = "PROMPT.md"\ncase_patterns = ["__evals__/cases/*.yaml"]'
    write_files(pytester.path, {"yama.toml": table})
    run("--ageval-cases").assert_outcomes(passed=1)
