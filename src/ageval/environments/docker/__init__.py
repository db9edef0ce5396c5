"""Containers, through the Docker SDK."""

from ageval.environments.docker.engine import problem
from ageval.environments.docker.launch import start

__all__ = ["problem", "start"]
