export OPENCODE_DISABLE_AUTOUPDATE=1 OPENCODE_DISABLE_MODELS_FETCH=1
export OPENCODE_CONFIG_CONTENT="$(cat <<CONFIG
{
  "model": "gateway/$AGEVAL_MODEL",
  "permission": {"bash": "ask", "edit": "ask"},
  "provider": {
    "gateway": {
      "npm": "@ai-sdk/openai-compatible",
      "options": {"baseURL": "$OPENAI_BASE_URL", "apiKey": "$OPENAI_API_KEY"},
      "models": {"$AGEVAL_MODEL": {}}
    }
  }
}
CONFIG
)"
exec opencode acp
