# shellcheck shell=bash
# What the three cloud scripts share. Each defines `up` and `down`, and then calls `main`.
set -euo pipefail
shopt -s inherit_errexit

# shellcheck disable=SC2034 # The scripts use them.
readonly agent_port=7420 last_port=7676

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

need() {
    for program in "$@"; do
        command -v "$program" >/dev/null || die "$program is not installed"
    done
}

# Usage: add_node NAME PUBLIC_ADDRESS PRIVATE_ADDRESS
add_node() {
    [[ $2 =~ ^[0-9.]+$ && $3 =~ ^[0-9.]+$ ]] || die "$1 has no address yet"
    printf '\n[[node]]\nname = "%s"\nagent = "%s:%s"\naddresses = ["%s"]\nslots = %s\n' \
        "$1" "$2" "$agent_port" "$3" "${SLOTS:-2}" >>"$name/cluster.toml"
}

check_image() {
    local description
    description=$(secmpi image measure --json --image "$image")
    [[ $description != *'"owners": []'* ]] ||
        die "the image has no owner: build it with --owner \"\$(secmpi attest key)\""
}

main() {
    name=${2:-}
    case ${1:-}:$# in
    up:5 | down:2) [[ $name =~ ^[a-z][a-z0-9]{2,19}$ ]] || die "NAME must be 3 to 20 small letters and digits" ;;
    *) die "usage: up NAME IMAGE NODES OWNER_CIDR, or down NAME" ;;
    esac
    if [ "$1" = down ]; then
        down
        rm -f "$name/cluster.toml"
        return
    fi

    image=$3 nodes=$4 owner_cidr=$5
    [[ $nodes =~ ^[1-9][0-9]*$ ]] || die "NODES must be a number"
    [[ $owner_cidr =~ ^[0-9.]+/[0-9]+$ ]] || die "OWNER_CIDR is where you connect from, such as 203.0.113.7/32"
    [ ! -e "$name/cluster.toml" ] || die "$name/cluster.toml exists: take that cluster down first"
    need secmpi
    check_image
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    mkdir -p "$name"
    echo 'version = 1' >"$name/cluster.toml"
    up
    echo "The nodes cost money until \`${0##*/} down $name\`. Use them with \`secmpi run --cluster $name\`." >&2
}
