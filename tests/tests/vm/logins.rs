//! The login to a host of guests. No guest boots here: a refusal of what the host offers shows that it has answered.

use secmpi_tests::{Outcome, Run, Sandbox};

/// Runs `secmpi vm up` through a remote shell that runs `script` before its command.
fn up_after(script: &str) -> Outcome {
    let sandbox = Sandbox::new();
    sandbox.script("rsh", &format!("{script}\nexec sh -c \"$2\""));
    sandbox.secmpi("vm up --image image --cluster c --host a --rsh ./rsh --platform snp --accel tcg").run()
}

#[test]
fn a_login_script_may_print_and_ask_questions() {
    let outcome = up_after("printf 'Welcome! Continue? '; read answer; printf 'Really? '; read answer");
    outcome.fails().says("SEV-SNP").says("on host a").lacks("cannot run");
}

#[test]
fn a_login_that_leads_to_no_fitting_helper_is_refused_with_its_cause() {
    for (script, cause) in [
        ("echo Permission denied >&2; exit 255", "Permission denied"),
        ("echo secmpi-qemu serves calls of version 1; exec cat >/dev/null", "another version of secmpi"),
        ("cat >/dev/null", "a login script reads all of its input"),
        ("exec head -c 2000000 /dev/zero 2>/dev/null", "the login keeps printing"),
    ] {
        up_after(script).fails().says("host a: cannot run").says(cause);
    }
}

#[test]
fn a_helper_that_is_not_where_it_was_named_is_found_with_the_right_path() {
    let sandbox = Sandbox::new();
    sandbox.script("rsh", "exec sh -c \"$2\"");
    let up =
        || sandbox.secmpi("vm up --image image --cluster c --host a --rsh ./rsh --platform snp --accel tcg --helper");
    up().arg("/absent").run().fails().says("cannot run").says("see --helper");
    up().arg(sandbox.installed("libexec/secmpi/secmpi-qemu")).run().fails().says("SEV-SNP").lacks("cannot run");
}
