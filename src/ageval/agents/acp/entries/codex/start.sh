mkdir -p "$HOME/.codex"
# Codex's own sandbox cannot start inside a container without capabilities.
cat >"$HOME/.codex/config.toml" <<CONFIG
model = "$AGEVAL_MODEL"
model_provider = "gateway"
sandbox_mode = "danger-full-access"

[model_providers.gateway]
name = "gateway"
base_url = "$OPENAI_BASE_URL"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
CONFIG
export INITIAL_AGENT_MODE="${INITIAL_AGENT_MODE:-agent-full-access}"
exec codex-acp
