# yaml-language-server: $schema=../../schemas/profiles.json
format: ageval.profiles/1
environment: auto
