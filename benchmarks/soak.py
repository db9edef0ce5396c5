"""Make 200 attempts in Docker while the runner is killed at random moments and resumed, and the model server drops
connections, stalls and answers 429. Exits with 1 unless every attempt has exactly one result and nothing is left over.
"""

from __future__ import annotations

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ageval.environments.docker.engine import RUN_LABEL, labelled
from ageval.environments.docker.images import BASE_IMAGE
from ageval.records.models import Slot
from ageval.records.store import RunStore
from benchmarks import inputs
from tests.support.commands import BIN
from tests.support.model_server import DROP, STALL, TORN, Fault, ModelServer, Received, Reply

TASKS = 10
FAULTS = {"dropped": DROP, "torn": TORN, "stalled": STALL, "429": Fault(429, retry_after=1)}
FAULT_SHARE = 0.15
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM)
MOST_STARTS = 300


class Soak:
    def __init__(self, folder: Path, seed: int, longest: float) -> None:
        self.counts: Counter[str] = Counter()
        self._folder = folder
        self._longest = longest
        self._kills, self._faults = random.Random(seed), random.Random(seed)
        self._passed: dict[Slot, str] = {}
        """The id of each attempt that has been seen to pass, which must never change."""
        self._problems: list[str] = []
        (folder / "tmp").mkdir()

    def answer(self, request: Received) -> object:
        if self._faults.random() < FAULT_SHARE:
            name = self._faults.choice(list(FAULTS))
            self.counts[name] += 1
            return FAULTS[name]
        has_acted = request.body["messages"][-1]["role"] == "tool"
        return Reply("Done.") if has_acted else Reply(calls=[("bash", {"command": inputs.WRITE_ANSWER})])

    def run(self, url: str, attempts: int) -> list[str]:
        """Returns what went wrong."""
        case = {
            "model": {"name": "openai/soak", "timeout": 3},
            "context": {"tools": [{"builtin": "bash"}]},
            "steps": [{"id": "work", "user": "Write the answer."}],
        }
        task = {"case.yaml": case, "evaluator.py": inputs.EVALUATOR}
        root = inputs.dataset(self._folder / "dataset", task, image=BASE_IMAGE, tasks=TASKS)
        begin = ["-k", str(attempts // TASKS), "--base-url", url]
        store = None
        for _ in range(MOST_STARTS):
            code = self._run_for_a_while(root, ["--resume", store.header.id, "--retry-errors"] if store else begin)
            if headers := sorted(root.glob(".ageval/runs/*/run.json")):
                self._look_at(store := RunStore.open(headers[0].parent))
            if code == 0 and store:
                return [*self._problems, *self._judge(store, attempts)]
        return [f"the run had not ended after {MOST_STARTS} starts"]

    def _run_for_a_while(self, root: Path, arguments: list[str]) -> int:
        variables = os.environ | {"TMPDIR": str(self._folder / "tmp")}
        with subprocess.Popen(
            [BIN / "ageval", "run", *arguments],
            cwd=root,
            env=variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts a background job with SIGINT ignored, and the runner would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as runner:
            try:
                said = runner.communicate(timeout=self._kills.uniform(1, self._longest))[1]
            except subprocess.TimeoutExpired:
                runner.send_signal(chosen := self._kills.choice(SIGNALS))
                self.counts[chosen.name] += 1
                said = runner.communicate(timeout=120)[1]
        if "Traceback" in said or "never retrieved" in said:
            self._problems.append(f"the runner printed:\n{said[-3000:]}")
        return runner.returncode

    def _look_at(self, store: RunStore) -> None:
        passed = {result.slot: result.id for result in store.results() if result.status == "PASS"}
        self._problems += (
            f"{slot} was lost or made again" for slot in self._passed if passed.get(slot) != self._passed[slot]
        )
        self._passed = passed
        print(f"{len(passed)} of {store.header.planned} passed", file=sys.stderr)

    def _judge(self, store: RunStore, attempts: int) -> Iterator[str]:
        tries = [store.load(result).result for result in store.results(superseded=True)]
        self.counts["errors retried"] = sum(each.status == "ERROR" for each in tries)
        verdicts = Counter((each.slot, each.status) for each in tries if each.status != "ERROR")
        if verdicts != Counter((slot, "PASS") for slot in store.header.slots()) or verdicts.total() != attempts:
            yield f"{verdicts.total()} verdicts in {len(verdicts)} places, and not one PASS in each of {attempts}"
        yield from (f"the {item.kind} {item.name} is left" for item in labelled(f"{RUN_LABEL}={store.header.id}"))
        left = (*(self._folder / "tmp").iterdir(), *store.folder.glob(".*"))
        yield from (f"{path} is left" for path in left)
        yield from (
            f"there is a second run, {path.name}" for path in store.folder.parent.glob("*/") if path != store.folder
        )


def main() -> int:
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--attempts", type=int, default=200, help=f"a multiple of {TASKS} (default: 200)")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="default: a random one")
    parser.add_argument("--longest", type=float, default=20, metavar="SECONDS", help="between kills (default: 20)")
    asked = parser.parse_args()
    if asked.attempts < TASKS or asked.attempts % TASKS:
        parser.error(f"--attempts must be a multiple of {TASKS}")
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        soak = Soak(Path(folder), asked.seed, asked.longest)
        with ModelServer(soak.answer) as server:
            problems = soak.run(server.url, asked.attempts)
    print(f"Seed {asked.seed}: {', '.join(f'{count} {name}' for name, count in sorted(soak.counts.items()))}.")
    print("\n".join(problems) or f"Exactly {asked.attempts} results, no duplicates, no leftovers.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
