ENV LANG=C.UTF-8
# There is no USER line, so that a task's Dockerfile can install packages. Attempts choose their user when they start.
RUN groupadd --gid 10001 ageval \
 && useradd --uid 10001 --gid 10001 --no-log-init --no-create-home --home-dir /attempt/home --shell /bin/bash ageval \
 && mkdir --mode 1777 /attempt
CMD ["bash"]
