#!/bin/sh
# Runs the repository's tests in a copy of it. Put your own command on the last line.
set -eu
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R . "$copy"
cd "$copy"
make test
