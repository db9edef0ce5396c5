"""What all the attempts of a run share."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from typing import TYPE_CHECKING

from ageval.environments.protocol import Environment, EnvironmentSpec
from ageval.environments.start import start_environment
from ageval.errors import AttemptError, RunStopped
from ageval.progress import reporter

if TYPE_CHECKING:
    from ageval.models.live import LiveModel

_MOST_CLOSING = 8


class Venue:
    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.images_with_python: dict[str | None, bool] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @functools.cached_property
    def live_model(self) -> LiveModel:
        from ageval.models.live import LiveModel

        return LiveModel()

    async def start(self, spec: EnvironmentSpec) -> Environment:
        # Removal must keep pace, or finished containers would pile up.
        while len(self._closing) > _MOST_CLOSING:
            await asyncio.wait(self._closing, return_when=asyncio.FIRST_COMPLETED)
        return await start_environment(dataclasses.replace(spec, run_id=self.run_id))

    def release(self, environment: Environment | asyncio.Task[Environment]) -> None:
        """Close an environment, or one that is still starting, without making the attempt wait for it."""
        closing = asyncio.create_task(_close(environment))
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        while self._closing:
            await asyncio.wait(self._closing)


async def _close(environment: Environment | asyncio.Task[Environment]) -> None:
    if isinstance(environment, asyncio.Task):
        environment.cancel()
        await asyncio.wait([environment])
        if environment.cancelled() or environment.exception():
            return
        environment = environment.result()
    try:
        await environment.close()
    except RunStopped:
        pass  # The run says so once; resuming it removes what is left.
    except (AttemptError, OSError) as error:
        reporter().warn(f"an environment could not be removed ({error}); `ageval clean` tries again")
