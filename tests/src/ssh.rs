//! Real ssh between the hosts of a lab.

use crate::{Job, Lab, Run, Sandbox, is_root, skip, which};

impl Lab {
    /// Lets the user `ada` log in from the third host to the first two, with `ssh -F ssh_config`.
    pub fn serve_ssh(&self) -> Option<[Job; 2]> {
        let Some(sshd) = which("sshd") else {
            skip("sshd is not installed; `scripts/setup cluster` installs it");
            return None;
        };
        let sandbox = &self.sandbox;
        let (work, home) = (sandbox.path("").display().to_string(), sandbox.home().display().to_string());
        let uid = if is_root() { Sandbox::ORDINARY_UID } else { rustix::process::getuid().as_raw() };
        sandbox.write("passwd", format!("ada:x:{uid}:{uid}::{home}:/bin/bash\n"));
        // Login scripts that print are common, and must not be taken for the agent.
        sandbox.write("../home/.bashrc", "echo Welcome to the cluster\n");
        (0..3).for_each(|node| drop(self.admin(node, "mount -n --bind passwd /etc/passwd")));
        for key in ["host-key", "user-key"] {
            self.command(2, "ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", key]).run().succeeds();
        }
        let server =
            format!("Port 2222\nHostKey {work}host-key\nAuthorizedKeysFile {work}user-key.pub\nStrictModes no\n");
        sandbox.write("sshd_config", server + &format!("PidFile none\nSetEnv TMPDIR={work}../tmp\n"));
        let host_key = std::fs::read_to_string(sandbox.path("host-key.pub")).unwrap();
        sandbox.write("known_hosts", format!("* {host_key}"));
        sandbox
            .write("ssh_config", "Port 2222\nIdentityFile user-key\nUserKnownHostsFile known_hosts\nBatchMode yes\n");
        Some([0, 1].map(|node| self.serve(node, 2222, &format!("{} -D -f {work}sshd_config", sshd.display()))))
    }
}
