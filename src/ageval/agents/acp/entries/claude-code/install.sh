from_npm claude-agent-acp @agentclientprotocol/claude-agent-acp
