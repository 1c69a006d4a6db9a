# shellcheck shell=sh
# One end of a tunnel. Arguments: one of the *_key and *_up functions, the scratch directory, the device, and for
# *_up the rest below. *_key prints a public key; *_up holds the tunnel until its input ends.
set -eu
action=$1 device=$3 files=$2/$3
address=${4-} peer=${5-} remote=${6-} port=${7-} peer_key=${8-} role=${9-} cipher=${10-} options=${11-}
umask 077

need() {
    command -v "$1" >/dev/null || { echo "$1 is not installed (Debian package $2)" && exit 1; }
}

start_daemon() {
    "$@" >"$files.log" 2>&1 </dev/null &
    daemon=$!
    trap 'kill $daemon 2>/dev/null; wait' EXIT
    trap 'exit 1' INT HUP TERM PIPE
}

# Waits up to 20 s, while the daemon lives, for a command to succeed.
await() {
    for _ in $(seq 400); do
        "$@" >/dev/null 2>&1 && return
        kill -0 "$daemon" 2>/dev/null || break
        sleep 0.05
    done
    tail -n 4 "$files.log"
    echo "the tunnel did not come up: it needs /dev/net/tun, UDP port $port and, on real hosts, root"
    exit 1
}

openvpn_key() {
    need openvpn openvpn
    need openssl openssl
    [ -e "$files.crt" ] || openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
        -subj "/CN=$device" -keyout "$files.key" -out "$files.crt"
    openssl x509 -in "$files.crt" -noout -fingerprint -sha256 | cut -d= -f2
}

openvpn_up() {
    if [ "$role" = server ]; then set -- --tls-server --dh none; else set -- --tls-client --remote "$remote"; fi
    : >"$files.log"
    # shellcheck disable=SC2086 # a list of options
    start_daemon openvpn "$@" --dev "$device" --dev-type tun --proto udp4 --port "$port" --ifconfig "$address" "$peer" \
        --cert "$files.crt" --key "$files.key" --peer-fingerprint "$peer_key" --data-ciphers "$cipher" --verb 3 $options
    await grep -q 'link local' "$files.log"
    echo ready
    await grep -q 'Initialization Sequence Completed' "$files.log"
    if grep -q 'DCO device' "$files.log"; then offload=', kernel offload'; else offload=; fi
    echo "ready $(openvpn --version | head -n 1 | cut -d' ' -f1,2), UDP, $cipher$offload $options"
    cat >/dev/null
}

wireguard_key() {
    need wg wireguard-tools
    [ -e "$files.wg" ] || wg genkey >"$files.wg"
    wg pubkey <"$files.wg"
}

wireguard_up() {
    if ip link add name "$device" type wireguard 2>/dev/null; then
        trap 'ip link delete "$device"' EXIT
        trap 'exit 1' INT HUP TERM PIPE
        version="WireGuard in Linux $(uname -r)"
    else
        need wireguard-go "wireguard-go; the kernel's WireGuard is absent or needs root"
        start_daemon wireguard-go --foreground "$device"
        await wg show "$device"
        version=$(wireguard-go --version | head -n 1)
    fi
    wg set "$device" private-key "$files.wg" listen-port "$port" peer "$peer_key" allowed-ips "$peer" \
        endpoint "$remote:$port"
    ip address add "$address/24" dev "$device"
    ip link set "$device" up
    echo ready
    echo "ready $version"
    cat >/dev/null
}

"$action"
