set -eu

# from_npm PROGRAM PACKAGE...: install the packages, unless the image already has the program.
from_npm() {
    command -v "$1" >/dev/null && return
    shift
    command -v npm >/dev/null || { apt-get update && apt-get install --yes --no-install-recommends nodejs npm; }
    npm install --global "$@"
}

