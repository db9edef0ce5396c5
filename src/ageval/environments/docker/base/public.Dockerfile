# Follows a FROM line that names a public Python image. That image has no bytecode, which slows every start of Python.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends curl git procps \
 && rm -rf /var/lib/apt/lists/* \
 && pip install --no-cache-dir pytest \
 && (python -m compileall -q /usr/local/lib || true)
