# shellcheck shell=bash
# For the stand-ins of agent programs. Each checks its arguments as the real one does, and then runs the test's
# script.sh, which lies beside it.

here=$(dirname "$0")
out=$here/../out

refuse() {
    echo "error: $*" >&2
    exit 1
}

mark() { echo "$*" >>"$out/marks"; }

await() { while [[ -d $out && ! -e $out/$1 ]]; do sleep 0.01; done; }

# True only the first time that any invocation asks.
first_time() { mkdir "$out/once-${1:-}" 2>/dev/null; }

quoted() {
    local text=${1//\\/\\\\}
    text=${text//\"/\\\"}
    printf '"%s"' "${text//$'\n'/\\n}"
}

# shellcheck source=/dev/null
play() { source "$here/script.sh"; }
