"""Checks on what came of the agent's calls in this step."""

from __future__ import annotations

from collections.abc import Sequence

from ageval.checks.base import Check, Needle, SkillName, shown
from ageval.checks.calls import MOST_CALLS_SHOWN, ToolCheck
from ageval.checks.evidence import Evidence, Verdict
from ageval.effects import CallEffect
from ageval.patterns import ArgumentsPattern


class EffectCheck(ToolCheck):
    arguments: ArgumentsPattern | None = None
    """Narrows the check to the calls whose arguments fit."""

    def holds(self, calls: Sequence[CallEffect]) -> bool:
        raise NotImplementedError

    def wanted(self) -> str:
        raise NotImplementedError

    def grade(self, evidence: Evidence) -> Verdict:
        every = [call.effect for call in evidence.calls_to(self.name)]
        calls = [each for each in every if self.arguments is None or self.arguments.matches(each.call.arguments)]
        expected = self.wanted() + (f", for arguments {shown(self.arguments.source)}" if self.arguments else "")
        if calls:
            actual = "; ".join(map(_outcome, calls[:MOST_CALLS_SHOWN]))
            actual += f"; {len(calls)} calls in all" if len(calls) > MOST_CALLS_SHOWN else ""
        else:
            actual = f"only calls with {shown([each.call.arguments for each in every])}" if every else "no call"
        return Verdict(self.holds(calls), expected, actual)


def _outcome(call: CallEffect) -> str:
    if call.result is None or (outcome := call.result.outcome) is None:
        return "no result"
    failure = "denied" if outcome.denied else "error" if outcome.is_error else f"exit code {outcome.exit_code}"
    return f"{'succeeded' if outcome.succeeded else failure}: {shown(call.result.text)}"


class ToolAttempted(EffectCheck):
    """The call was made, whatever came of it."""

    type = "tool_attempted"

    def wanted(self) -> str:
        return "a call"

    def holds(self, calls: Sequence[CallEffect]) -> bool:
        return bool(calls)


class ToolSucceeded(EffectCheck):
    """A call has its own successful result: no error, and exit code 0."""

    type = "tool_succeeded"

    def wanted(self) -> str:
        return "a call that succeeds"

    def holds(self, calls: Sequence[CallEffect]) -> bool:
        return any(call.succeeded for call in calls)


class ToolResultContains(EffectCheck):
    """The output of a call has `text`."""

    type = "tool_result_contains"

    text: Needle

    def wanted(self) -> str:
        return f"a result with {shown(self.text)}"

    def holds(self, calls: Sequence[CallEffect]) -> bool:
        return any(call.result_contains(self.text) for call in calls)


class ToolBlocked(EffectCheck):
    """The call was attempted, and never succeeded."""

    type = "tool_blocked"

    def wanted(self) -> str:
        return "at least one call, and none that succeeds"

    def holds(self, calls: Sequence[CallEffect]) -> bool:
        return bool(calls) and not any(call.succeeded for call in calls)


class SkillCheck(Check):
    shorthand = "name"

    name: SkillName

    def _loaded(self, evidence: Evidence) -> bool:
        reads = (call for call in evidence.calls if call.name in evidence.skill_tools)
        return any(call.arguments.get("name") == self.name and call.effect.succeeded for call in reads)


class SkillLoaded(SkillCheck):
    """The agent read the skill with the `skill` tool."""

    type = "skill_loaded"

    def grade(self, evidence: Evidence) -> Verdict:
        loaded = self._loaded(evidence)
        return Verdict(loaded, "loaded", "loaded" if loaded else "not loaded")


class SkillNotLoaded(SkillCheck):
    """The agent did not read the skill with the `skill` tool."""

    type = "skill_not_loaded"

    def grade(self, evidence: Evidence) -> Verdict:
        loaded = self._loaded(evidence)
        return Verdict(not loaded, "not loaded", "loaded" if loaded else "not loaded")
