name: read_file
description: Read one file of the task under review.
parameters:
  type: object
  properties:
    path: {type: string, description: From the task's folder.}
  required: [path]
