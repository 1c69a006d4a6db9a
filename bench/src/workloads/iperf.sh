# shellcheck shell=sh
# The second node sends one TCP stream to the first, and pings it meanwhile. It prints iperf3's report, and then ping's.
# Arguments: the first node's address, and the seconds.
set -eu
port=7418
if [ "$OMPI_COMM_WORLD_RANK" = 0 ]; then
    exec iperf3 --server --one-off --port $port >/dev/null
fi

for _ in $(seq 200); do
    # The first second lets the queues fill, and does not count.
    (sleep 1 && exec ping -i 0.02 -w "$2" "$1") >pings &
    pinger=$!
    if iperf3 --client "$1" --port $port --omit 1 --time "$2" --json >report && ! grep -q '"error"' report; then
        wait $pinger || true
        exec cat report pings
    fi
    # The server is not listening yet.
    kill $pinger
    sleep 0.05
done
cat report >&2
exit 1
