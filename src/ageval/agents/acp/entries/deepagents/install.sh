# It accepts version 1 of the ACP library, and then fails to import it.
[ -d /opt/deepagents ] || python3 -m pip install --no-cache-dir --target /opt/deepagents \
    deepagents-acp==0.0.13 langchain-openai 'agent-client-protocol<1'
