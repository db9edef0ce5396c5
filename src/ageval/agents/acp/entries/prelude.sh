set -eu

from_apt() {
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "$@"
}

# from_npm PROGRAM PACKAGE...: install the packages, unless the image already has the program.
from_npm() {
    command -v "$1" >/dev/null && return
    shift
    command -v npm >/dev/null || from_apt ca-certificates nodejs npm
    npm install --global "$@"
}

# The model gateway needs Python.
command -v python3 >/dev/null || from_apt ca-certificates python3 python3-pip

