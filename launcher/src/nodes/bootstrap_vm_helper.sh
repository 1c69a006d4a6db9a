#!/bin/sh
# shellcheck disable=SC2015,SC2093 # Each is meant: it gives up on one place, or leaves the loop for good.
# Usage: bootstrap_vm_helper.sh PATH SHA256
# Runs `secmpi-qemu serve` of this digest: the one at PATH, one from the cache, or one that the owner sends.
#
# As in bootstrap.sh, every command ends in a semicolon, and none holds a single quote, a backslash or an exclamation mark.
installed=$1 digest=$2;
is_right() { [ -x "$1" ] && [ "$(sha256sum <"$1" 2>/dev/null)" = "$digest  -" ]; };
is_right "$installed" && exec "$installed" serve;
for cache in "${XDG_CACHE_HOME:-$HOME/.cache}/secmpi" "${TMPDIR:-/tmp}/secmpi-$(id -u)"; do
    (umask 077; mkdir -p "$cache") 2>/dev/null;
    # Another user may have made it.
    [ "$(stat -c %u "$cache" 2>/dev/null)" = "$(id -u)" ] && chmod 700 "$cache" || continue;
    kept=$cache/qemu-$digest/secmpi-qemu;
    if is_right "$kept"; then :; else
        mkdir -p "${kept%/*}" && new=$(mktemp "$kept.XXXXXX" 2>/dev/null) && chmod 700 "$new" || continue;
        # This finds a file system that is mounted noexec.
        [ -x "$new" ] || { rm -f "$new"; continue; };
        # The owner sends line ends until it hears something, then a size, and that many bytes.
        echo; echo "secmpi-send libexec/secmpi/secmpi-qemu";
        while read -r size && [ -z "$size" ]; do :; done;
        head -c "${size:-0}" >"$new";
        is_right "$new" || { rm -f "$new"; break; };
        # Hosts may share the cache, so nothing in it is ever replaced: another may be running it.
        ln "$new" "$kept" 2>/dev/null || is_right "$kept" || mv "$new" "$kept";
        rm -f "$new";
    fi;
    # Without input it ends at once, which shows whether this host can run it.
    "$kept" serve </dev/null >/dev/null && exec "$kept" serve;
    break;
done;
# A host of another kind may have its own build.
[ -x "$installed" ] && exec "$installed" serve;
echo "this host cannot keep or run the helper from your machine: it needs room in ~/.cache or /tmp, the same kind of processor, and a C library as new" >&2;
exit 1;
