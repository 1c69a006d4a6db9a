#!/bin/sh
# Applies a DHCP lease: address, route and MTU. Names and name servers are not taken from the network.
# shellcheck disable=SC2154 # udhcpc sets the variables.
set -e
[ "$1" = bound ] || exit 0

ip -4 address flush dev "$interface"
ip address add "$ip/${mask:-32}" dev "$interface"
[ -z "$mtu" ] || ip link set dev "$interface" mtu "$mtu"
if [ -n "$router" ]; then
    # Some clouds lease a /32, so the router needs a route of its own.
    ip route replace "${router%% *}" dev "$interface"
    ip route replace default via "${router%% *}"
fi
echo "$ip ${serverid:-255.255.255.255} ${lease:-3600}" >/run/lease
