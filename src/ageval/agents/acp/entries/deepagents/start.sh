exec python3 -I -c '
import asyncio, os, sys

sys.path.insert(0, "/opt/deepagents")

import acp
from deepagents import create_deep_agent
from deepagents.backends import LocalShellBackend
from deepagents_acp.server import AgentServerACP
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import MemorySaver


def build(session):
    return create_deep_agent(
        model=ChatOpenAI(model=os.environ["AGEVAL_MODEL"]),
        backend=LocalShellBackend(root_dir=session.cwd, virtual_mode=False, inherit_env=True),
        checkpointer=MemorySaver(),
        interrupt_on={"execute": True, "write_file": True, "edit_file": True},
    )


asyncio.run(acp.run_agent(AgentServerACP(agent=build)))
'
