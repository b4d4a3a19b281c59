#!/bin/sh
# Gets Chromium for the report's browser tests, where that needs no password. Without it those tests are skipped.
set -eu

for name in "${CHROMIUM:-chromium}" chromium-browser google-chrome; do
    command -v "$name" >/dev/null && exit 0
done

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    echo "Installing Chromium for the browser tests."
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
else
    echo "No Chromium found, so the browser tests will be skipped. Install it, or set CHROMIUM to its path."
fi
