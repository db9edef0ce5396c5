from_npm opencode opencode-ai
