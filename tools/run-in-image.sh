#!/bin/sh
# Run the suite inside a vLLM image: first the image's own patch step, which `--entrypoint` skips, then the cases.
# Usage: TQCONF_PATCH='COMMAND' run-in-image.sh [OPTIONS OF tqconf run]
#    or: TQCONF_PATCH='COMMAND' run-in-image.sh check FILE [-- OPTIONS]
set -eu

if ! sh -ec "${TQCONF_PATCH:-true}"; then
    echo "INCOMPLETE: the patch command failed, so this is not the build that would serve" >&2
    exit 3
fi

suite=$(dirname "$0")/..
if [ -d "$suite/wheels" ]; then
    set_up() { python3 -m pip install --quiet --no-index --find-links "$suite/wheels" turboquant-conformance; }
else
    set_up() { python3 -m pip install --quiet "$suite"; }
fi
if ! (cd / && python3 -c 'import tqconf' 2>/dev/null) && ! set_up; then
    echo "INCOMPLETE: the suite could not be installed" >&2
    exit 3
fi

[ "${1:-}" = check ] || set -- run "$@"

# Not with -m, which would let a checkout of vLLM in this folder stand in for the installed one.
exec python3 -c 'import sys; del sys.path[0]; from tqconf.cli import main; sys.exit(main())' "$@"
