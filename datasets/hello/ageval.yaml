# yaml-language-server: $schema=../../schemas/dataset.json
format: ageval.dataset/1
dataset_id: ageval/hello
version: 1.0.0
description: One small task that uses every part of a task's layout.
