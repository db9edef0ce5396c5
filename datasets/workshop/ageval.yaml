# yaml-language-server: $schema=../../schemas/dataset.json
format: ageval.dataset/1
dataset_id: ageval/workshop
version: 1.0.0
description: Six small jobs of the kinds that agents are given, each scored in a different way.
