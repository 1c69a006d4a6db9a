#!/bin/sh
# shellcheck disable=SC2015,SC2093 # Each is meant: it gives up on one place, or leaves the loop for good.
# Usage: bootstrap.sh PATH DIGEST VERSION ARGUMENT...
# Runs the agent of this digest: the one at PATH, one from the cache, or one that the owner sends.
#
# It reaches a node as one line within a login shell's quotes. So every command ends in a semicolon, and none holds a
# single quote, a backslash or an exclamation mark.
installed=$1 digest=$2 version=$3;
shift 3;
is_right() { "$1" is "$digest" </dev/null; };
# The owner sends line ends until it hears something, then a size, and that many bytes.
receive() {
    echo; echo "secmpi-send $1";
    while read -r size && [ -z "$size" ]; do :; done;
    head -c "${size:-0}" >"$new/$1";
};
is_right "$installed" 2>/dev/null && exec "$installed" "$@";
for cache in "${XDG_CACHE_HOME:-$HOME/.cache}/secmpi" "${TMPDIR:-/tmp}/secmpi-$(id -u)"; do
    (umask 077; mkdir -p "$cache") 2>/dev/null;
    # Another user may have made it.
    [ "$(stat -c %u "$cache" 2>/dev/null)" = "$(id -u)" ] && chmod 700 "$cache" || continue;
    for kept in "$cache/$digest"*; do
        is_right "$kept/bin/secmpi-agent" 2>/dev/null && exec "$kept/bin/secmpi-agent" "$@";
    done;
    new=$(mktemp -d "$cache/new.XXXXXX" 2>/dev/null) || continue;
    agent=$new/bin/secmpi-agent;
    # This also finds a file system that is mounted noexec.
    mkdir -p "$new/bin" "$new/lib/secmpi" && touch "$agent" && chmod 700 "$agent";
    [ -x "$agent" ] || { rm -rf "$new"; continue; };
    trap : HUP PIPE;
    receive bin/secmpi-agent && receive lib/secmpi/libsecmpi_guard.so && receive lib/secmpi/libuct_sectcp.so;
    is_right "$agent" || { rm -rf "$new"; break; };
    # Nodes may share the cache, so nothing in it is ever replaced: another may be running it.
    kept=$cache/$digest;
    mv -T "$new" "$kept" 2>/dev/null || is_right "$kept/bin/secmpi-agent" 2>/dev/null ||
        { kept=$kept.${new##*.}; mv "$new" "$kept"; };
    rm -rf "$new";
    exec "$kept/bin/secmpi-agent" "$@";
done;
# A node of another kind may have its own build.
[ "$("$installed" --version 2>/dev/null)" = "$version" ] && exec "$installed" "$@";
echo "this node cannot keep or run the agent from the machine of the owner: it needs room in ~/.cache or /tmp, the same kind of processor, and a C library as new; or install secmpi here, and name it with --agent" >&2;
echo; echo "secmpi-agent failed";
exit 1;
