//! A real Slurm among the hosts of a lab.

use crate::{Job, Lab, PATIENCE, eventually, is_root, skip, which};

/// The lab's network is private, so it does without munge.
const SETTINGS: &str = "ClusterName=lab
SlurmctldHost=node2
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,bf_interval=1
MailProg=/bin/true
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
NodeName=node[0-1] CPUs=4
PartitionName=all Nodes=ALL Default=YES
";

impl Lab {
    /// If not, the test has been reported as skipped.
    pub(crate) fn can_serve_slurm() -> bool {
        let can = is_root() && which("slurmctld").and(which("slurmd")).is_some();
        if !can {
            skip("it needs root, and Slurm, which `scripts/setup cluster` installs");
        }
        can
    }

    /// Makes the third host the controller of the first two.
    pub fn serve_slurm(&self) -> Option<Vec<Job>> {
        self.serve_slurm_with("")
    }

    /// The same, with further lines of `slurm.conf`.
    pub(crate) fn serve_slurm_with(&self, settings: &str) -> Option<Vec<Job>> {
        if !Self::can_serve_slurm() {
            return None;
        }
        self.sandbox.write("slurm/slurm.conf", [SETTINGS, settings].concat());
        self.sandbox.write("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n");
        // Each host gets its own /run, and no sight of the machine's control groups.
        let mounts =
            "mount -n --bind slurm /etc/slurm; mount -n -t tmpfs none /run; mount -n -t tmpfs none /sys/fs/cgroup";
        (0..3).for_each(|node| drop(self.admin(node, mounts)));
        let serve = |node, port, daemon| self.serve_by(node, port, self.admin_command(node, daemon).arg("-D"));
        let daemons = vec![serve(2, 6817, "slurmctld"), serve(0, 6818, "slurmd"), serve(1, 6818, "slurmd")];
        assert!(eventually(PATIENCE, || self.admin(2, "sinfo -h -o '%D %t'").stdout == "2 idle\n"));
        Some(daemons)
    }
}
