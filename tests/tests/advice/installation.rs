//! Advice about the machine on which secmpi runs: its packages, its settings and the user's home.

use std::fs;
use std::process::Command;

use secmpi_tests::{Run, Sandbox, advice, is_root, repository, skip};

#[test]
fn an_installation_that_lacks_a_part_is_installed_again() {
    let sandbox = Sandbox::new();
    let install = || Command::new(repository("scripts/install")).arg(sandbox.path("prefix")).run();
    let secmpi = |words: &str| sandbox.command(sandbox.path("prefix/bin/secmpi")).words(words).run();
    install().succeeds();
    for part in ["libexec/secmpi/secmpi-local", "lib/secmpi/libsecmpi_guard.so"] {
        fs::remove_file(sandbox.path("prefix").join(part)).unwrap();
        secmpi("run --local 1 true").fails().says("install secmpi again");
        secmpi("doctor").fails().prints("install secmpi again");
        install().succeeds();
        secmpi("run --local 1 true").succeeds();
    }
}

/// The packages are installed already, so their programs are taken out of `PATH` and put back.
#[test]
fn a_missing_program_comes_with_the_package_that_is_named() {
    let sandbox = Sandbox::new();
    let sh = |script: &str| sandbox.command("sh").args(["-ec", script]).run();
    let run = || {
        let path = format!("{}:{}", sandbox.installed("bin").display(), sandbox.path("programs").display());
        sandbox.secmpi("run --local 1 true").env("PATH", path).run()
    };
    sh("mkdir programs; ln -s /usr/bin/* programs").succeeds();
    fs::remove_file(sandbox.path("programs/swtpm")).unwrap();
    let package = advice(run().fails(), "install the package ", &['\n']).rsplit(' ').next().unwrap().to_owned();
    sh(&format!("cp -sf $(dpkg -L {package} | grep ^/usr/bin/) programs")).succeeds();
    run().succeeds();
}

#[test]
fn another_home_is_named_where_the_usual_one_cannot_be_used() {
    let sandbox = Sandbox::new();
    let elsewhere = sandbox.path("elsewhere");
    for (obstacle, words) in [("jobs", "run --local 1 true"), ("volumes", "volume create store")] {
        sandbox.write(&format!("../home/.config/secmpi/{obstacle}"), "a file where a directory should be");
        sandbox.secmpi(words).run().fails().says("set SECMPI_HOME to another place");
        sandbox.secmpi(words).env("SECMPI_HOME", &elsewhere).run().succeeds();
    }
    // This user has no entry in /etc/passwd, as in many containers.
    let mut homeless = sandbox.command("unshare");
    homeless.words("--map-user 54321 secmpi attest key").env_remove("HOME");
    homeless.run().fails().says("set SECMPI_HOME");
    homeless.env("SECMPI_HOME", &elsewhere).run().succeeds();
}

/// The limit belongs to a user namespace of the test's own.
#[test]
fn user_namespaces_are_allowed_for_local_nodes() {
    let sandbox = Sandbox::new();
    let run_with = |setting: &str| {
        let script = format!(
            "sysctl user.max_user_namespaces=0; sysctl {setting}
            exec setpriv --inh-caps -all --ambient-caps -all secmpi run --local 1 true"
        );
        let mut unshare = sandbox.command("unshare");
        unshare.words("--map-user 65534 --map-group 65534 --keep-caps sh -ec").arg(script).run()
    };
    let refused = run_with("user.max_user_namespaces=0");
    run_with(advice(refused.fails(), "user.max_user_namespaces=", &[','])).succeeds();
}

/// The device is a copy in a mount namespace of the test's own. Its module is loaded already.
#[test]
fn the_tun_device_is_opened_to_users() {
    if !is_root() {
        return skip("it needs root, to make a device");
    }
    let sandbox = Sandbox::unprivileged();
    let run_after = |command: &str| {
        let user = Sandbox::ORDINARY_UID;
        let script = format!(
            "mount -n -t tmpfs none /dev/net; mknod -m 600 /dev/net/tun c 10 200; {command}
            exec setpriv --reuid {user} --regid {user} --clear-groups secmpi run --local 1 true"
        );
        sandbox.adopt(Command::new("unshare")).args(["--mount", "sh", "-ec", &script]).run()
    };
    let warned = run_after("true");
    run_after(advice(warned.says("no private network"), "chmod", &['`'])).succeeds().lacks("no private network");
}
