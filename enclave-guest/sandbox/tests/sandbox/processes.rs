//! How processes start, and that none outlasts its job.

use std::path::Path;

use secmpi_sandbox::{Command, Isolation, Spec, User, probe, raise_file_limit};

use crate::job::{ALL, DIRECTORY, IN_NAMESPACES, Job, eventually, refusal, shell, spec};
use crate::node::{is_root, on_node};

const ESCAPE: &str = "(setsid env -i sleep 1000 &); sleep 1000";

/// The node's living processes of this name.
fn named(name: &str) -> Vec<i32> {
    let found = std::process::Command::new("pgrep").args(["-x", "-r", "DRST", name]).output().unwrap().stdout;
    String::from_utf8(found).unwrap().lines().map(|pid| pid.parse().unwrap()).collect()
}

fn signal(name: &str, signal: i32) {
    let [pid] = named(name)[..] else { panic!("not one {name}") };
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
}

#[test]
fn a_process_starts_clean() {
    on_node("ulimit -Sn 500; trap '' HUP USR1; exec 7</dev/null", async || {
        raise_file_limit();
        for isolation in ALL {
            let (job, user) = (Job::new(isolation).await, User::current());
            let ids = format!("{} {} 0027 500", user.uid, user.gid);
            assert_eq!(job.says("id -u; id -g; umask; ulimit -n").await, ids);
            assert_eq!(job.says("ls /proc/$$/fd; [ $(ps -o sid= $$) = $$ ]").await, "0 1 2");
            let field = async |name| {
                let value = job.says(&format!("exec awk '/^{name}:/ {{ print $2 }}' /proc/self/status")).await;
                u64::from_str_radix(&value, 16).unwrap()
            };
            assert_eq!((field("SigBlk").await, field("SigIgn").await & 0x7fff_ffff), (0, 0));
            let (net_admin, sys_admin) = (1 << 12, 1 << 21);
            assert_eq!(field("CapPrm").await & if is_root() { net_admin | sys_admin } else { u64::MAX }, 0);
            assert_eq!(field("NoNewPrivs").await == 1, isolation == Isolation::Bare && !is_root());
            job.end().await;
        }
    });
}

#[test]
fn statuses_signals_and_bad_commands() {
    on_node("", async || {
        for isolation in ALL {
            let job = Job::new(isolation).await;
            let exits = job.start("exit 7").await;
            assert_eq!([exits.wait().await, exits.wait().await], [7, 7]);
            let (spared, hit) = (job.start("exec sleep 1000").await, job.start("exec sleep 1000").await);
            job.sandbox.signal_all(libc::SIGUSR1, &[spared.id()]).await.unwrap();
            assert_eq!(hit.wait().await, 128 + libc::SIGUSR1 as u8);
            spared.signal_group(libc::SIGTERM);
            assert_eq!(spared.wait().await, 128 + libc::SIGTERM as u8);

            let command = || shell("", std::fs::File::open("/dev/null").unwrap().into());
            let error = async |command| job.sandbox.spawn(command).await.err().unwrap().to_string();
            assert!(error(Command { program: "absent".into(), ..command() }).await.contains("cannot run absent"));
            assert!(error(Command { directory: "/absent".into(), ..command() }).await.contains("cannot enter /absent"));
            let mut long = command();
            long.arguments.extend(vec!["x".repeat(100_000).into(); 10]);
            assert_eq!(job.sandbox.spawn(long).await.unwrap().wait().await, 0);
            job.end().await;
        }
    });
}

#[test]
fn kill_all_spares_no_process_and_every_file() {
    on_node("", async || {
        for isolation in ALL {
            let job = Job::new(isolation).await;
            job.says("echo result >$D/work/file").await;
            drop(job.start(ESCAPE).await);
            eventually(|| named("sleep").len() == 2).await;
            for number in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2] {
                signal("secmpi-init", number);
                signal("secmpi-keeper", number);
            }
            job.sandbox.kill_all().await;
            assert_eq!(named("sleep"), []);
            assert_eq!(job.says("cat $D/work/file").await, "result");
            job.end().await;
        }
    });
}

#[test]
fn the_job_ends_with_init_the_keeper_or_the_host_program() {
    on_node("", async || {
        for (isolation, victim) in ALL.into_iter().flat_map(|one| ["init", "keeper", "host"].map(|who| (one, who))) {
            let job = Job::new(isolation).await;
            job.says("mkdir -p $D/work/locked/below; chmod 0 $D/work/locked").await;
            let process = job.start(ESCAPE).await;
            eventually(|| named("sleep").len() == 2).await;
            if victim == "host" {
                drop(job);
            } else {
                signal(&format!("secmpi-{victim}"), libc::SIGKILL);
                assert!(job.sandbox.lost().await.contains("was killed"));
                job.end().await;
            }
            assert_eq!(process.wait().await, 137);
            eventually(|| ["sleep", "secmpi-init", "secmpi-keeper"].iter().all(|name| named(name).is_empty())).await;
            assert!(!Path::new(DIRECTORY).exists(), "{isolation:?} {victim}");
        }
    });
}

#[test]
fn a_container_starts_inside() {
    on_node("", async || {
        for isolation in IN_NAMESPACES {
            let job = Job::new(isolation).await;
            let container = "bwrap --unshare-user --unshare-pid --dev-bind / / --proc /proc readlink /proc/self";
            assert_eq!(job.says(container).await, "2");
            job.end().await;
        }
    });
}

#[test]
fn root_runs_a_job_for_another_user() {
    on_node("echo secret >roots; chmod 600 roots", async || {
        if !is_root() {
            return assert!(User::named("root").unwrap_err().to_string().contains("only root"));
        }
        // Root of a test's user namespace has no other user.
        if !std::fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295") {
            return;
        }
        for isolation in ALL {
            let job = Job::of(Spec { user: User::named("nobody").unwrap(), ..spec(isolation) }).await;
            assert_eq!(job.says("id -un; stat -c %U $D $D/work roots").await, "nobody nobody nobody root");
            job.refuses("cat roots", "Permission denied").await;
            job.says("ln -s $PWD/roots $D/tmp/trap").await;
            assert!(job.sandbox.write("tmp/trap", b"", 0o600).await.is_err());
            job.end().await;
            assert_eq!(std::fs::read("roots").unwrap(), b"secret\n");
        }
    });
}

/// Sets a limit of zero in a user namespace round the test.
fn forbid(kind: &str) -> String {
    let script =
        format!("echo 0 >/proc/sys/user/max_{kind}_namespaces; exec setpriv --inh-caps -all --ambient-caps -all");
    format!("printf '#!/bin/sh\\n{script} \"$@\"' >limit; chmod +x limit; AS=\"$AS unshare -c --keep-caps ./limit\"")
}

#[test]
fn the_probe_finds_everything_allowed() {
    on_node("", async || {
        let ability = probe(&User::current()).await.unwrap();
        assert_eq!((ability.isolation, ability.reason), (Isolation::Full, None));
    });
}

#[test]
fn the_probe_finds_network_namespaces_forbidden() {
    on_node(&forbid("net"), async || {
        let ability = probe(&User::current()).await.unwrap();
        assert_eq!(ability.isolation, Isolation::NoNetwork);
        assert!(ability.reason.unwrap().contains("sysctl user.max_net_namespaces="));
        assert!(refusal(spec(Isolation::Full)).await.contains("network namespace"));
    });
}

#[test]
fn the_probe_finds_no_tun() {
    on_node("mount -t tmpfs none /dev/net", async || {
        let ability = probe(&User::current()).await.unwrap();
        assert_eq!(ability.isolation, Isolation::NoNetwork);
        assert!(ability.reason.unwrap().contains("modprobe tun"));
    });
}

#[test]
fn the_probe_finds_user_namespaces_forbidden() {
    on_node(&forbid("user"), async || {
        let ability = probe(&User::current()).await.unwrap();
        assert_eq!(ability.isolation, Isolation::Bare);
        assert!(ability.reason.unwrap().contains("sysctl user.max_user_namespaces="));
        Job::new(Isolation::Bare).await.refuses("python3 -c 'import socket; socket.socket()'", "Permission").await;
    });
}

#[test]
fn a_node_with_masked_proc_and_sys_still_gives_a_network() {
    let docker = "mount --bind -o ro /proc/sys /proc/sys; mount -t tmpfs none /sys/kernel; ip link add outer type veth";
    on_node(&format!("mount -t sysfs none /sys; {docker}"), async || {
        let job = Job::new(Isolation::Full).await;
        assert_eq!(job.says("ls /sys/class/net; cat /proc/$$/comm").await, "lo secmpi0 sh");
        let _process = job.start(ESCAPE).await;
        eventually(|| named("sleep").len() == 2).await;
        job.end().await;
        assert_eq!(named("sleep"), []);
    });
}
