# The agent's image. Its build context lacks evaluation/, solution/ and the evaluator.
FROM ageval-attempt:base
ENV TZ=UTC
