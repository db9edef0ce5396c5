"""A small ACP agent on the ACP library. It asks the gateway what to do, and asks permission for each command."""

import asyncio
import json
import os
import subprocess
import urllib.request

import acp
from acp import schema

TOOLS = [{"type": "function", "function": {"name": "shell", "parameters": {"type": "object"}}}]
CHOICES = [
    schema.PermissionOption(option_id="ever", name="Always", kind="allow_always"),
    schema.PermissionOption(option_id="yes", name="Yes", kind="allow_once"),
    schema.PermissionOption(option_id="no", name="No", kind="reject_once"),
]


def ask_model(messages):
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"model": os.environ["AGEVAL_MODEL"], "messages": messages, "tools": TOOLS}).encode(),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]


def text(words):
    return schema.TextContentBlock(type="text", text=words)


class Agent:
    def on_connect(self, client):
        self.client, self.messages = client, []

    async def initialize(self, protocol_version, **_):
        return schema.InitializeResponse(protocol_version=protocol_version)

    async def new_session(self, cwd, **_):
        self.cwd = cwd
        return schema.NewSessionResponse(session_id="only")

    async def prompt(self, session_id, prompt, **_):
        self.messages.append({"role": "user", "content": prompt[0].text})
        while True:
            self.messages.append(reply := ask_model(self.messages))
            for word in (reply["content"] or "").splitlines(keepends=True):
                await self.tell(schema.AgentMessageChunk(session_update="agent_message_chunk", content=text(word)))
            if not reply.get("tool_calls"):
                return schema.PromptResponse(stop_reason="end_turn")
            for call in reply["tool_calls"]:
                result = await self.carry_out(call["id"], json.loads(call["function"]["arguments"]))
                self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async def carry_out(self, call_id, arguments):
        await self.tell(
            schema.ToolCallStart(session_update="tool_call", tool_call_id=call_id, title="Run", kind="execute")
        )
        asked = schema.ToolCallUpdate(tool_call_id=call_id, raw_input=arguments)
        answer = await self.client.request_permission(session_id="only", tool_call=asked, options=CHOICES)
        if answer.outcome.option_id != "yes":
            return "Not allowed."
        done = run(arguments["command"], self.cwd)
        await self.tell(
            schema.ToolCallProgress(
                session_update="tool_call_update",
                tool_call_id=call_id,
                status="completed",
                content=[schema.ContentToolCallContent(type="content", content=text(done.stdout))],
                raw_output={"exit_code": done.returncode},
            )
        )
        return done.stdout

    async def tell(self, update):
        await self.client.session_update(session_id="only", update=update)


def run(command, cwd):
    return subprocess.run(command, shell=True, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)


if __name__ == "__main__":
    asyncio.run(acp.run_agent(Agent()))
