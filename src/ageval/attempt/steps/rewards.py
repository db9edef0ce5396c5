"""Reads a verifier's rewards, and adds those of several steps up to a verdict."""

from __future__ import annotations

import json
import statistics
from collections.abc import Mapping, Sequence

from ageval.documents.text import decode
from ageval.environments.commands import read_file
from ageval.environments.protocol import Environment
from ageval.errors import AttemptError
from ageval.records.models import Evaluation

FOLDER = "/logs/verifier"
MAIN = "reward"
Rewards = Mapping[str, float]


async def read_rewards(environment: Environment) -> Rewards:
    name, content = "reward.json", await read_file(environment, f"{FOLDER}/reward.json")
    if content is None:
        name, content = "reward.txt", await read_file(environment, f"{FOLDER}/reward.txt")
    if content is None:
        raise AttemptError("reward_missing", f"test.sh wrote neither {FOLDER}/reward.json nor reward.txt")
    try:
        rewards = json.loads(content) if name == "reward.json" else {MAIN: float(decode(content))}
    except (ValueError, RecursionError):
        rewards = None
    if not (rewards and isinstance(rewards, dict) and all(map(_is_finite, rewards.values()))):
        wanted = "a flat object of finite numbers" if name == "reward.json" else "one finite number"
        raise AttemptError(
            "reward_invalid", f"{name} must hold {wanted}, but holds {content[:100].decode(errors='replace')!r}"
        )
    return {key: float(value) for key, value in rewards.items()}


def meets(rewards: Rewards, floors: Rewards) -> bool:
    return all(key in rewards and rewards[key] >= floor for key, floor in floors.items())


def evaluation_of(steps: Sequence[tuple[str | None, Rewards]], *, last_counts: bool) -> Evaluation:
    counted = [rewards for _, rewards in (steps[-1:] if last_counts else steps)]
    keys = dict.fromkeys(key for rewards in counted for key in rewards)
    metrics = {key: statistics.fmean(rewards.get(key, 0.0) for rewards in counted) for key in keys}
    score = _score(metrics)
    rows = [
        {"id": name, "score": _score(each), "status": "PASS" if _score(each) >= 1 else "FAIL"}
        for name, each in steps
        if name
    ]
    reason = "" if score >= 1 else f"the reward is {score:g}"
    return Evaluation(
        status="FAIL" if reason else "PASS", score=score, reason=reason, metrics=metrics, checks=tuple(rows)
    )


def _score(rewards: Rewards) -> float:
    """Where no metric is named as the main one, the lowest decides."""
    return rewards.get(MAIN, min(rewards.values()))


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e308
