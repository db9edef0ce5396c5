# yaml-language-server: $schema=../../schemas/profiles.json
format: ageval.profiles/1
environment: auto
agent_profiles:
  solver:
    # Written-down replies stand in for a model, so no key is needed. `--model NAME` asks a real one.
    response_script: solution/responses.yaml
