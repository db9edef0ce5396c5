name: list_files
description: List the files of the task under review.
parameters: {type: object, properties: {}}
