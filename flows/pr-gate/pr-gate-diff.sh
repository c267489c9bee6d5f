#!/bin/sh
# Prints what the pull request changes, or fails if that is more than a model can be shown.
set -eu
BYTES_MAX=300000

# Or its own .gitattributes could declare a file binary, to hide it.
echo '* !diff' > .git/info/attributes
git diff --no-ext-diff --no-textconv origin/HEAD...HEAD > "$TMPDIR/diff"
if [ "$(wc -c < "$TMPDIR/diff")" -gt $BYTES_MAX ]; then
  echo "the change is larger than $BYTES_MAX bytes, so a person has to review it" >&2
  exit 1
fi
git diff --shortstat origin/HEAD...HEAD | grep . || echo "Nothing is changed."
iconv -c -f UTF-8 -t UTF-8 "$TMPDIR/diff" | tr -d '\000'
