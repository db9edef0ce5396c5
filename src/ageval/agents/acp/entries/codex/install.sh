from_npm codex-acp @agentclientprotocol/codex-acp
