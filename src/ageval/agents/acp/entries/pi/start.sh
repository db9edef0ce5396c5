mkdir -p "$HOME/.pi/agent"
cat >"$HOME/.pi/agent/models.json" <<CONFIG
{
  "providers": {
    "gateway": {
      "api": "openai-completions",
      "baseUrl": "$OPENAI_BASE_URL",
      "apiKey": "$OPENAI_API_KEY",
      "models": [{"id": "$AGEVAL_MODEL"}]
    }
  }
}
CONFIG
cat >"$HOME/.pi/agent/settings.json" <<CONFIG
{"defaultProvider": "gateway", "defaultModel": "$AGEVAL_MODEL"}
CONFIG
exec pi-acp
