# shellcheck shell=bash
# Sourced: unpacks Debian's arm64 packages. They are not installed: arm64 MPI packages would displace the host's.

# Usage: arm_apt_begin DIRECTORY
arm_apt_begin() {
    mkdir -p "$1"/apt/{lists/partial,cache,debs}
    root=$(realpath "$1")
    arm_apt=(-o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::status=/dev/null
        -o Dir::State::Lists="$root/apt/lists" -o Dir::Cache="$root/apt/cache" -o APT::Sandbox::User="$(id -un)")
    # One unreachable source must not stop a download that the others can serve.
    apt-get -qq "${arm_apt[@]}" update || true
}

# Usage: arm_apt_unpack PACKAGE...
arm_apt_unpack() {
    (cd "$root/apt/debs" && apt-get -qq "${arm_apt[@]}" download "$@")
    for package in "$root"/apt/debs/*.deb; do
        dpkg-deb -x "$package" "$root"
    done
    rm -r "$root/apt"
}
