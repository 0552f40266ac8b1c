#!/bin/sh
# Run the suite inside a vLLM image: first the image's own patch step, which `--entrypoint` skips, then the cases.
# Usage: TQCONF_PATCH='COMMAND' run-in-image.sh [OPTIONS OF tqconf run]
#    or: TQCONF_PATCH='COMMAND' run-in-image.sh baseline|bundle|calibrate|check|doctor [ITS ARGUMENTS]
# `check` needs the image's name in TQCONF_IMAGE, to know that this is the one which its file runs.
set -eu

if ! sh -ec "${TQCONF_PATCH:-true}"; then
    echo "INCOMPLETE: the patch command failed, so this is not the build that would serve" >&2
    exit 3
fi

# Keep the current folder off the path, or a checkout of vLLM or of the suite would stand in for the installed one.
import_suite='import sys; del sys.path[0]; from tqconf.cli import main'

suite=$(dirname "$0")/..
install_from() {
    # An image's Python may be the system's. That is safe to add to, since the installer replaces nothing.
    [ -f "$suite/$1/install.py" ] && PIP_BREAK_SYSTEM_PACKAGES=1 python3 "$suite/$1/install.py" >&2
}
# The wheels may be for another Python or CPU than the image's. Then pip's index is tried.
if ! python3 -c "$import_suite" 2>/dev/null; then
    export TQCONF_SUITE_WAS_ADDED=1  # so a deployment of this image has none of the suite's plugins
    if ! install_from wheels && ! install_from tools; then
        echo "INCOMPLETE: the suite could not be installed" >&2
        exit 3
    fi
fi

case "${1:-}" in
    baseline | bundle | calibrate | check | doctor) ;;
    *) set -- run "$@" ;;
esac

exec python3 -c "$import_suite; sys.exit(main())" "$@"
