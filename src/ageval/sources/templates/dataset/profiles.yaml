# yaml-language-server: $schema=SCHEMA_FOLDER/profiles.json
format: ageval.profiles/1
environment: auto # Docker if there is an engine, else bubblewrap, else this machine.
agent_profiles:
  "*":
    # Replies written down in each task stand in for a model, so no key is needed.
    # For a real one, pass --model, or replace the next line with `model: EXAMPLE_MODEL`.
    response_script: solution/responses.yaml
