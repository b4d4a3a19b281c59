#!/bin/sh
# Installs conda-forge's llama.cpp into .tools/llama.cpp, for the tests of the ggml backend and of the log readers.
# To test a build of your own instead, set SEATRIAL_LLAMA_CPP to its prefix: the folder that holds bin/ and lib/.
set -eu

version=9222
prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools/llama.cpp"
stamp="$prefix/.installed-$version"
mkdir -p "$(dirname "$prefix")"

if [ -n "${SEATRIAL_LLAMA_CPP:-}" ]; then
    if [ ! -x "$SEATRIAL_LLAMA_CPP/bin/llama-bench" ]; then
        echo "SEATRIAL_LLAMA_CPP is $SEATRIAL_LLAMA_CPP, which has no bin/llama-bench." >&2
        exit 1
    fi
    own="$(cd "$SEATRIAL_LLAMA_CPP" && pwd -P)"
    if [ "$own" != "$(cd "$prefix" 2>/dev/null && pwd -P)" ]; then
        rm -rf "$prefix"
        ln -s "$own" "$prefix"
    fi
    exit 0
fi

if [ -e "$stamp" ] || { [ -L "$prefix" ] && [ -x "$prefix/bin/llama-bench" ]; }; then
    exit 0
fi

for installer in micromamba mamba conda; do
    if command -v "$installer" >/dev/null; then
        rm -rf "$prefix"
        # The plain requirement would pick a CUDA build of several gigabytes on a machine that has the driver.
        CONDA_OVERRIDE_CUDA='' "$installer" create --quiet --yes --prefix "$prefix" \
            --override-channels --channel conda-forge "llama.cpp=$version" >/dev/null
        touch "$stamp"
        exit 0
    fi
done

cat >&2 <<MESSAGE
The tests need llama.cpp, and none of micromamba, mamba and conda is here to install it. Either
  - install micromamba (https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html), or
  - name a llama.cpp with shared libraries: SEATRIAL_LLAMA_CPP="\$(brew --prefix)" make test
    after \`brew install llama.cpp\`, or the prefix that you gave to \`cmake --install\`.
MESSAGE
exit 1
