#!/bin/sh
# Prints what the pull request changes, or fails if that is more than a model can be shown.
set -eu
BYTES_MAX=300000

# Or a NUL byte, .gitattributes or .gitmodules could hide a part of it.
change() {
  git diff --text --ignore-submodules=none --no-ext-diff --no-textconv "$@" origin/HEAD...HEAD
}

# For the count of lines, which leaves out files that are declared binary.
echo '* diff' > .git/info/attributes
change --patch > "$TMPDIR/diff"
if [ "$(wc -c < "$TMPDIR/diff")" -gt $BYTES_MAX ]; then
  echo "the change is larger than $BYTES_MAX bytes, so a person has to review it" >&2
  exit 1
fi
change --shortstat | grep . || echo "Nothing is changed."
iconv -c -f UTF-8 -t UTF-8 "$TMPDIR/diff" | tr -d '\000'
