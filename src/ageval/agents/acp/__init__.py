"""Any agent that speaks the Agent Client Protocol, started inside the task's environment."""

from __future__ import annotations

import importlib.util

from ageval.agents.acp.options import AcpOptions
from ageval.agents.executors import AgentContext, Executor
from ageval.agents.protocol import Agent
from ageval.errors import InputError


def _make(seat: AgentContext, options: AcpOptions) -> Agent:
    from ageval.agents.acp.agent import AcpAgent

    return AcpAgent(seat, options)


def _check(_: AcpOptions) -> None:
    if importlib.util.find_spec("acp") is None:
        fix = "install the extra, in a clone of ageval: pip install '.[acp]'"
        raise InputError.of("`executor: acp` needs the ACP library", fix=fix, code="unsupported_capability")


EXECUTOR = Executor(AcpOptions, _make, install=AcpOptions.install_script, check=_check)
