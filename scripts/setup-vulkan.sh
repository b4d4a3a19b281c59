#!/bin/sh
# Puts software Vulkan (Mesa's lavapipe and the Vulkan loader, from conda-forge) into .tools/vulkan.
# `native` finds it there by itself. For any other program: . .tools/vulkan/env.sh
#
# With --if-no-gpu it does nothing on a machine that has a Vulkan driver of its own.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
prefix=$root/.tools/vulkan
advice="Install your GPU's Vulkan driver, or a software one (Debian and Ubuntu: apt install mesa-vulkan-drivers libvulkan1)."

# macOS has Metal and Windows has DirectX 12.
[ "$(uname -s)" = Linux ] || exit 0
[ -f "$prefix/env.sh" ] && grep -qF "$prefix/" "$prefix/env.sh" && exit 0

has_driver() {
    for manifest in /usr/share/vulkan/icd.d/*.json /etc/vulkan/icd.d/*.json; do
        [ -f "$manifest" ] && return 0
    done
    [ -n "${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-}" ]
}

if [ "${1:-}" = --if-no-gpu ] && has_driver; then
    exit 0
fi

installer=$(command -v micromamba || command -v mamba || command -v conda || true)
if [ -z "$installer" ]; then
    has_driver && exit 0
    echo "There is no Vulkan driver, and no micromamba, mamba or conda to fetch a software one with. $advice" >&2
    exit 1
fi

echo "Fetching software Vulkan into .tools/vulkan" >&2
rm -rf "$prefix"
if ! "$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "mesa-lavapipe>=25" libvulkan-loader >&2; then
    rm -rf "$prefix"
    echo "Software Vulkan could not be fetched. $advice" >&2
    exit 1
fi

# The loader gets a folder of its own, so that putting it on the library path shadows nothing else.
mkdir -p "$prefix/loader"
ln -sf ../lib/libvulkan.so.1 "$prefix/loader/libvulkan.so.1"
manifest=$(ls "$prefix"/share/vulkan/icd.d/lvp_icd*.json)

# Written last: it marks a finished set-up.
cat > "$prefix/env.sh" <<EOF
export VK_DRIVER_FILES="$manifest"
export LD_LIBRARY_PATH="$prefix/loader\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
EOF
