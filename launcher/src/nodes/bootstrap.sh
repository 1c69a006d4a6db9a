#!/bin/sh
# shellcheck disable=SC2015,SC2093 # Each is meant: it gives up on one place, or leaves the loop for good.
# shellcheck disable=SC2086 # An offer is split into its words.
# Usage: bootstrap.sh PATH DIGEST VERSION ARGUMENT...
# Runs the agent of this digest: the one at PATH, one from the cache, or one that the owner sends or points to.
#
# It reaches a node as one line within a login shell's quotes. So every command ends in a semicolon, and none holds a
# single quote, a backslash or an exclamation mark.
installed=$1 digest=$2 version=$3;
shift 3;
# A shell runs an empty file as a script that succeeds.
is_right() { [ -s "$(command -v "$1")" ] && "$1" is "$digest" </dev/null; };
volume=libexec/secmpi/secmpi-volume;
# The owner sends line ends until it hears something, then a size, and that many bytes. In place of the first size it
# may send the word "from" and an offer, which names a node that has all the files.
ask() {
    echo; echo "secmpi-send $1";
    while read -r size offer && [ -z "$size" ]; do :; done;
};
take() { head -c "${size:-0}" >"$new/$1"; };
# Usage: fetch FILE SIZE HASH. Neither the other node nor the network is trusted: the hash is from the owner.
fetch() {
    echo; echo "secmpi-fetching";
    timeout 60 bash --norc -c "exec 3<>/dev/tcp/$host/$port && echo secmpi-get $ticket $1 >&3 && head -c $2 <&3" >"$new/$1" &&
        [ "$(sha256sum <"$new/$1" | cut -c1-64)" = "$3" ];
};
# Usage: fetch_all PORT TICKET, then the size and the hash of each file, then the addresses of the other node.
fetch_all() {
    port=$1 ticket=$2 of_agent="$3 $4" of_guard="$5 $6" of_transport="$7 $8" of_volume="$9 ${10}";
    shift 10;
    for host; do
        timeout 2 bash --norc -c "exec 3<>/dev/tcp/$host/$port" &&
            fetch bin/secmpi-agent $of_agent &&
            fetch lib/secmpi/libsecmpi_guard.so $of_guard &&
            fetch lib/secmpi/libuct_sectcp.so $of_transport &&
            fetch $volume $of_volume && return 0;
    done;
    return 1;
};
receive_all() {
    ask bin/secmpi-agent;
    if [ "$size" = from ]; then
        # A node that shares this cache may have filled it meanwhile.
        is_right "$cache/$digest/bin/secmpi-agent" 2>/dev/null && rm -rf "$new" && exec "$cache/$digest/bin/secmpi-agent" "$@";
        fetch_all $offer </dev/null 2>/dev/null && return;
        # What failed its check must not be run, even if the owner sends nothing more.
        for file in "$agent" "$new"/lib*/secmpi/*; do [ -e "$file" ] && : >"$file"; done;
        ask bin/secmpi-agent;
    fi;
    take bin/secmpi-agent;
    for file in lib/secmpi/libsecmpi_guard.so lib/secmpi/libuct_sectcp.so $volume; do ask $file; take $file; done;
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
    mkdir -p "$new/bin" "$new/lib/secmpi" "$new/libexec/secmpi" && touch "$agent" && chmod 700 "$agent";
    [ -x "$agent" ] || { rm -rf "$new"; continue; };
    trap : HUP PIPE;
    receive_all "$@";
    chmod 700 "$new/$volume";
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
