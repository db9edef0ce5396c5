mkdir -p "$HOME/.grok"
cat >"$HOME/.grok/config.toml" <<CONFIG
[models]
default = "gateway"

[model.gateway]
model = "$AGEVAL_MODEL"
base_url = "$OPENAI_BASE_URL"
env_key = "OPENAI_API_KEY"
CONFIG
exec grok agent stdio
