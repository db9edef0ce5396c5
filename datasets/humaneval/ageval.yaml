# yaml-language-server: $schema=../../schemas/dataset.json
format: ageval.dataset/1
dataset_id: ageval/humaneval
version: 1.0.0
description: OpenAI's 164 HumanEval problems, as tasks for an agent with a shell.
provenance:
  kind: port
  upstream:
    name: HumanEval
    url: https://github.com/openai/human-eval
    commit: 463c980b59e818ace59f6f9803cd92c749ceae61
  parity:
    claims: [The problems and their tests are unchanged.]
    known_gaps:
      - The agent has a shell and many turns, so scores are not those of single completions.
      - Arguments and results cross between processes as plain data.
assets:
  - path: downloads/HumanEval.jsonl.gz
    url: https://github.com/openai/human-eval/raw/463c980b59e818ace59f6f9803cd92c749ceae61/data/HumanEval.jsonl.gz
    sha256: b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef
prepare: prepare.sh
