"""LiteLLM takes seconds to import, so it is loaded once, in a thread, and only for live models."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import threading
import warnings
from concurrent.futures import Future
from typing import Any

# Otherwise it reads a `.env` above its own folder, and fetches prices, headers and tokenizers from the internet.
_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_OFFLINE_MODE": "True",
    "LITELLM_MODE": "PRODUCTION",
}


@functools.cache
def loading() -> Future[Any]:
    """Starts the import if need be. The result is the `litellm` module."""
    os.environ.update(_OFFLINE)
    future: Future[Any] = Future()
    # A running future cannot be cancelled, so a caller that gives up spoils it for no other.
    future.set_running_or_notify_cancel()
    threading.Thread(target=_load, args=(future,), name="import litellm", daemon=True).start()
    return future


async def loaded() -> Any:
    os.environ.update(_OFFLINE)  # Some are read at each call, and a test may have restored the variables since.
    future = loading()
    return future.result() if future.done() else await asyncio.wrap_future(future)


async def settled() -> None:
    """Waits for the import if it has been started. Call it before an agent's clock starts, which must not count it."""
    if loading.cache_info().currsize:
        await loaded()


def _load(future: Future[Any]) -> None:
    try:
        import litellm

        litellm.suppress_debug_info = True
        # Its log repeats the errors that we report ourselves, without masking keys.
        if "LITELLM_LOG" not in os.environ:
            logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)
        # Pydantic's remarks on LiteLLM's own types are nothing that a user can act on.
        warnings.filterwarnings("ignore", message="Pydantic serializer warnings|.* is using the `ReadOnly` qualifier")
        future.set_result(litellm)
    except Exception as error:
        future.set_exception(error)
