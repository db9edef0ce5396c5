"""Drives the attempt, on the host. A task that only plays its case needs no run.py."""

from lib.notes import note_on
from shared.lib.text import signature

from ageval_sdk import RunContext


async def run(ctx: RunContext) -> None:
    (ctx.workspace_root / "signature.txt").write_text(signature() + "\n", encoding="utf-8")
    played = await ctx.run_case()
    ctx.publish_json("note", note_on(ctx.params.require_str("k"), played))
