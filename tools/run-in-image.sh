#!/bin/sh
# Run the suite inside a vLLM image: first the image's own patch step, which `--entrypoint` skips, then the cases.
# Usage: TQCONF_PATCH='COMMAND' run-in-image.sh [OPTIONS OF tqconf run]
#    or: TQCONF_PATCH='COMMAND' run-in-image.sh baseline|bundle|calibrate|check|doctor [ITS ARGUMENTS]
set -eu

if ! sh -ec "${TQCONF_PATCH:-true}"; then
    echo "INCOMPLETE: the patch command failed, so this is not the build that would serve" >&2
    exit 3
fi

suite=$(dirname "$0")/..
installer=$suite/wheels/install.py
[ -f "$installer" ] || installer=$suite/tools/install.py
# An image's Python may be the system's. That is safe to add to, since the installer replaces nothing.
if ! (cd / && python3 -c 'import tqconf' 2>/dev/null) && ! PIP_BREAK_SYSTEM_PACKAGES=1 python3 "$installer" --quiet; then
    echo "INCOMPLETE: $installer could not install the suite" >&2
    exit 3
fi

case "${1:-}" in
    baseline | bundle | calibrate | check | doctor) ;;
    *) set -- run "$@" ;;
esac

# Not with -m, which would let a checkout of vLLM in this folder stand in for the installed one.
exec python3 -c 'import sys; del sys.path[0]; from tqconf.cli import main; sys.exit(main())' "$@"
