//! Tests of what asks a vendor run where no vendor can be reached.

use std::process::{Command, Stdio};

/// Set in a test that runs again.
const VARIABLE: &str = "SECMPI_TEST_ISOLATED";

pub fn is_isolated() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Runs the calling test again in a network that holds only loopback, unless it is there. If so, the caller returns.
pub fn ran_isolated() -> bool {
    if is_isolated() {
        return false;
    }
    let (test, program) = (std::thread::current(), std::env::current_exe().unwrap());
    let mut again = Command::new("unshare");
    // Root does without a user namespace, in which it could not read other users' files.
    again.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    again.args(["--net", "sh", "-ec", r#"PATH=$PATH:/usr/sbin ip link set lo up; exec "$@""#, "sh"]);
    again.arg(program).args(["--exact", test.name().unwrap()]).env(VARIABLE, "1");
    let report = String::from_utf8(again.stderr(Stdio::inherit()).output().unwrap().stdout).unwrap();
    assert!(report.contains("test result: ok. 1 passed"), "{report}");
    true
}
