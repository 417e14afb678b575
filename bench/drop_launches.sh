#!/usr/bin/env bash
# Runs `mixprec bench` so that its host times leave out the kernel launch, which is CUDA's cost and not mixprec's:
#   bench/drop_launches.sh mixprec bench --device cuda --only "host time"
# It needs a C compiler, and a build with CMAKE_CUDA_RUNTIME_LIBRARY=Shared.
set -euo pipefail
(($#)) || { echo "usage: $0 COMMAND..." >&2; exit 2; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${CC:-cc}" -O2 -shared -fPIC "$(dirname "$0")/drop_launches.c" -o "$work/drop_launches.so" -ldl
LD_PRELOAD=$work/drop_launches.so${LD_PRELOAD:+:$LD_PRELOAD} "$@"
