"""Stored runs, made without running anything."""

import base64
from datetime import timedelta

from ageval.records.models import (
    ArmInfo,
    Attempt,
    AttemptDetails,
    AttemptResult,
    CaseResult,
    CheckResult,
    DimensionScore,
    ErrorInfo,
    Evaluation,
    FileChange,
    Isolation,
    JudgeResult,
    PlannedTask,
    RunHeader,
    Setup,
    Source,
    StepRecord,
)
from ageval.records.store import RunStore, new_run_id
from ageval.transcript import Conversation, Generation, Message, ToolCall, ToolOutcome, ToolSchema, Transcript, Usage

DIGEST = "sha256:" + "ab" * 32
STATUSES = {"P": "PASS", "F": "FAIL", "E": "ERROR"}
USAGE = Usage(calls=1, input_tokens=100, output_tokens=20, cost_usd=0.01)
SETUP = Setup(model="openai/small", environment="docker", network="none")
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)
"""One pixel."""


def transcript_of(*messages):
    conversation = Conversation(name="solver", tools=[ToolSchema(name="bash")], messages=list(messages))
    return Transcript(conversations=[conversation])


def reply(text="", *calls, step="work"):
    generation = Generation(model="openai/small", usage=USAGE, started_at=1_800_000_000, seconds=0.5)
    return Message(role="assistant", content=text, tool_calls=calls, generation=generation, step=step)


def tool_result(call_id, text, step="work", **outcome):
    outcome = ToolOutcome(result_is_text=True, **outcome)
    return Message(role="tool", tool_call_id=call_id, content=text, outcome=outcome, step=step)


def short_conversation(answer="There are two lines."):
    return transcript_of(
        Message(role="system", content="Be brief."),
        Message(role="user", content="How long is list.txt?", step="work"),
        reply("", ToolCall(id="c1", name="bash", arguments={"command": "wc -l list.txt"})),
        tool_result("c1", "2 list.txt\n", exit_code=0),
        reply(answer),
    )


def attempt(task_id, number, status, details=None, *, setup=SETUP, **fields):
    defaults = {
        "score": None if status == "ERROR" else float(status == "PASS"),
        "reason": {"FAIL": f"the answer to {task_id} is wrong", "ERROR": "provider_error: 500"}.get(status, ""),
        "error": ErrorInfo(phase="run", title="provider_error", message="500") if status == "ERROR" else None,
        "isolation": Isolation(environment=setup.environment, network=setup.network),
        "usage": USAGE,
        "seconds": 1.5,
        "phases": {"environment": 0.3, "run": 1.0, "evaluate": 0.2},
    }
    result = AttemptResult(task_id=task_id, number=number, task_digest=DIGEST, status=status, **defaults | fields)
    return Attempt(result, details or AttemptDetails(transcript=short_conversation(f"{task_id} #{number} is done.")))


def store_run(root, outcomes, *, setup=SETUP, kind="dataset", status="finished", **header):
    """A run below `root`. `outcomes` gives each task a letter for each attempt: P, F, E, or `.` for unfinished."""
    tasks = tuple(PlannedTask(id=name, digest=DIGEST, attempts=len(row), setup=setup) for name, row in outcomes.items())
    source = Source(kind=kind, name="demo", path=str(root), package_digest=DIGEST)
    fields = {"id": new_run_id(), "source": source, "tasks": tasks} | header
    store = RunStore.create(root / ".ageval" / "runs", RunHeader(**fields))
    for name, row in outcomes.items():
        for number, letter in enumerate(row, 1):
            if letter in STATUSES:
                store.save(attempt(name, number, STATUSES[letter], setup=setup))
    if status != "running":
        store.update(status=status, ended_at=store.header.started_at + timedelta(seconds=12))
    return store


def store_arms(root, arms, *, tags=None, costs=None):
    """The runs of a matrix over the key `m`. `arms` gives each value its outcomes, and `costs` one attempt's cost."""
    run_ids, stores = tuple(new_run_id() for _ in arms), []
    for run_id, (value, outcomes), cost in zip(run_ids, arms.items(), costs or [0.01] * len(arms), strict=True):
        arm = ArmInfo(label=f"m={value}", settings={"m": value}, run_ids=run_ids)
        store = store_run(root, {name: "." * len(row) for name, row in outcomes.items()}, id=run_id, arm=arm)
        store.update(tasks=tuple(t.model_copy(update={"tags": (tags or {}).get(t.id, ())}) for t in store.header.tasks))
        for name, row in outcomes.items():
            for number, letter in enumerate(row, 1):
                if letter in STATUSES:
                    store.save(attempt(name, number, STATUSES[letter], usage=Usage(cost_usd=cost)))
        stores.append(store)
    return stores


def details_full_of(text):
    """`text` in every place where a model, a tool or a file can put some."""
    check = CheckResult(type="contains", passed=False, label=text, expected=text, actual=text)
    judge = JudgeResult(
        model=text, overall=0, passed=False, dimensions=[DimensionScore(name=text, score=1, reason=text)]
    )
    return AttemptDetails(
        transcript=transcript_of(
            Message(role="system", content=text),
            Message(role="user", content=[{"type": "text", "text": text}, {"type": "input_file", "filename": text}]),
            reply(text, ToolCall(id=text, name=text, arguments={"command": text})),
            tool_result(text, text, exit_code=1),
        ),
        case=CaseResult(status="FAIL", steps=[StepRecord(step_id=text, checks=[check], judge=judge)]),
        evaluation=Evaluation(status="FAIL", reason=text, metrics={text: text}, checks=[{"id": text, "status": text}]),
        logs={text: text},
        changes=[FileChange(path=text, kind="added", diff=f"+{text}\n")],
    )


def run_full_of(root, text):
    """A run whose one attempt failed, with `text` as the task's id, the reason, and all through the details."""
    store = store_run(root, {text: "."}, setup=SETUP.model_copy(update={"model": text}), warnings=(text,))
    store.save(attempt(text, 1, "FAIL", details_full_of(text), reason=text))
    return store


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
