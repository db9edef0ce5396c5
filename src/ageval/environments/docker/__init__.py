"""Runs commands in containers, through the Docker SDK."""

from ageval.environments.docker.container import start
from ageval.environments.docker.engine import problem
from ageval.environments.protocol import Capabilities, EnvironmentProvider

PROVIDER = EnvironmentProvider(
    start=start, problem=problem, capabilities=Capabilities(sandbox=True, images=True, users=True, compose=True)
)
