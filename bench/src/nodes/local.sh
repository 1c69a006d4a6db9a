# shellcheck shell=sh
# Process 1 of the namespaces that hold both local nodes: when it ends, the kernel removes everything.
# Arguments: the scratch directory (under /run), the two addresses, the congestion control, the limit in Mbit/s or 0,
# and any relay's command.
set -eu
PATH=$PATH:/usr/sbin:/sbin
mount -t tmpfs -o mode=755 tmpfs /run
mkdir -m 700 "$1"
ip link set lo up

ip netns add bench0
ip netns add bench1
if [ $# -gt 5 ]; then
    mkfifo "$1/relay"
    (shift 5 && exec "$@") >"$1/relay" &
    read -r _ <"$1/relay"
    for end in 0 1; do
        ip link set wire$end netns bench$end
        ip -n bench$end link set wire$end name eth0 txqueuelen 10000
    done
else
    ip link add name eth0 netns bench0 type veth peer name eth0 netns bench1
fi
ip -n bench0 address add "$2/24" dev eth0
ip -n bench1 address add "$3/24" dev eth0
for node in bench0 bench1; do
    ip -n $node link set lo up
    ip -n $node link set eth0 addrgenmode none up
    # The sysctl would take only those that the host allows its users.
    ip -n $node route change "${2%.*}.0/24" dev eth0 congctl "$4" ||
        { echo "this kernel lacks the congestion control $4: choose another with --congestion" && exit 1; }
    if [ "$5" != 0 ]; then
        # The bucket holds a third of a millisecond, and at least two of TCP's largest segments.
        tc -n $node qdisc add dev eth0 root tbf rate "$5mbit" burst $(($5 * 40 + 131072)) latency 20ms
    fi
done

# Stands in for ssh, with its empty environment.
cat >"$1/rsh" <<END
#!/bin/sh
if [ "\$1" = $2 ]; then node=bench0; else node=bench1; fi
shift
exec env -i PATH="\$PATH:/usr/sbin:/sbin" HOME="\$HOME" TMPDIR=$1 ip netns exec \$node \\
    unshare --uts --ipc sh -c 'hostname "\$0" && exec sh -c "\$1"' \$node "\$*"
END
chmod +x "$1/rsh"

# UCX passes over a device until the kernel calls it running, up to a second later.
for node in bench0 bench1; do
    for _ in $(seq 100); do
        ip -n $node link show eth0 | grep -Eq 'state (UP|UNKNOWN)' && break
        sleep 0.05
    done
done

echo ready
cat >/dev/null
exit 0
