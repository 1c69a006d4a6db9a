//! A node of a test's own: namespaces in which a script prepares the ground, and the test then runs again.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

const INSIDE: &str = "SECMPI_TEST_INSIDE";

/// `remote NAME` mounts `server/` at `NAME` with sshfs, over a pipe. `$AS` starts a program as the test's user.
const PRELUDE: &str = r#"
    mount -t tmpfs none /dev/shm
    mount --make-rshared /
    umask 0
    mkdir server server/a server/b local
    printf '#!/bin/sh\nexec /usr/lib/openssh/sftp-server\n' >sftp; chmod +x sftp
    remote() { mkdir -p "$1"; sshfs -o "allow_other,ssh_command=$PWD/sftp" "server:$PWD/server" "$1"; }
"#;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Runs `test` as root and as an ordinary user, each time after root has run `script` on a new node.
pub fn on_node(script: &str, test: impl AsyncFnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test());
    }
    let (as_root, as_ordinary): (&[_], _) = match is_root() {
        true => (&[], "setpriv --reuid 65534 --regid 65534 --clear-groups"),
        false => (&["--map-root-user"], "unshare --map-user 65534 --map-group 65534"),
    };
    let name = std::thread::current().name().unwrap().to_owned();
    for user in ["", as_ordinary] {
        let directory = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o755)).unwrap();
        let mut node = Command::new("timeout");
        node.args("-s KILL 200 unshare --mount --net --pid --mount-proc --kill-child".split(' ')).args(as_root);
        // A copy, since an ordinary user may not reach the build directory.
        node.args(["bash", "-ec", &format!("cp \"$0\" test\n{PRELUDE}\n{script}\n$AS ./test --exact {name}; exit")]);
        node.arg(std::env::current_exe().unwrap()).current_dir(&directory).env(INSIDE, "1").env("AS", user);
        let output = node.env("RUST_BACKTRACE", "0").output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
        assert!(output.status.success() && stdout.contains("1 passed"), "as {user:?}:\n{stdout}{stderr}");
    }
}
