# The scoring image: the place for tools that only the evaluator needs.
FROM ageval-attempt:base
ENV PYTHONHASHSEED=0
