//! Which files a job sees, which it can write, and that its own vanish.

use std::fs;
use std::path::Path;

use secmpi_sandbox::{Isolation, Spec, Workplace, bare_parent};

use crate::job::{ALL, DIRECTORY, IN_NAMESPACES, Job, eventually, here, refusal, spec};
use crate::node::{is_root, on_node};

/// Mounts `later` when the test asks.
const LATER: &str = "mkdir later; mkfifo go; (cat go; remote later; touch local/mounted) >/dev/null 2>&1 &";
const RDMA: &str = "
    mkdir dev; mount -t tmpfs none dev; mkdir dev/{shm,net,infiniband}; touch dev/{null,net/tun,infiniband/uverbs0,cxi0}
    mkdir dev/nvidia-caps-imex-channels; touch dev/nvidia-caps-imex-channels/channel0
    for name in null net/tun; do mount -n --bind /dev/$name dev/$name; done
    mount --make-rprivate /; mount -n --rbind dev /dev";

fn entries(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

fn denial(isolation: Isolation) -> &'static str {
    if isolation == Isolation::Bare { "Permission denied" } else { "Read-only file system" }
}

async fn mount_later() {
    fs::write("go", "").unwrap();
    eventually(|| Path::new("local/mounted").exists()).await;
}

#[test]
fn the_jobs_directory_is_furnished_and_vanishes_wherever_it_is() {
    on_node("", async || {
        let places = [(DIRECTORY.into(), None), (here("local/job"), None)];
        let backed = places.clone().map(|(directory, _)| (directory, Some(here("local"))));
        for (directory, backing) in places.into_iter().chain(backed) {
            for isolation in ALL {
                let job =
                    Job::of(Spec { directory: directory.clone(), backing: backing.clone(), ..spec(isolation) }).await;
                job.sandbox.write("text", b"written", 0o640).await.unwrap();
                job.sandbox.copy("program", fs::File::open("/bin/cat").unwrap()).await.unwrap();
                job.sandbox.link("link", Path::new("text")).await.unwrap();
                assert!(job.sandbox.write("../beside", b"", 0o600).await.is_err());
                let line =
                    format!("cd {}; ./program link; echo; stat -Lc %a . work session tmp text", directory.display());
                assert_eq!(job.says(&line).await, "written 700 700 700 700 640");
                if backing.is_some() {
                    assert_eq!(job.says("cat local/*/text").await, "written");
                } else if isolation != Isolation::Bare {
                    assert!(
                        job.sandbox.inspect(&directory).await.unwrap().is_memory && !directory.join("text").exists()
                    );
                }
                job.end().await;
                assert_eq!((entries("local"), entries("/dev/shm")), (0, 0));
            }
        }
    });
}

#[test]
fn a_directory_that_exists_is_refused_and_left() {
    on_node("", async || {
        let first = Job::new(Isolation::Bare).await;
        assert!(refusal(spec(Isolation::Bare)).await.contains("share one machine"));
        first.says("test -d $D/work").await;
    });
}

#[test]
fn a_place_that_cannot_hold_a_job_is_refused() {
    on_node("mount -t tmpfs -o noexec none /dev/shm; remote far", async || {
        assert_ne!(bare_parent(None).unwrap(), Path::new("/dev/shm"));
        for place in [here("far"), "/dev/shm".into()] {
            assert!(bare_parent(Some(&place)).is_err());
            assert!(
                refusal(Spec { backing: Some(place), ..spec(Isolation::Full) }).await.contains("cannot hold a job")
            );
        }
        Job::new(Isolation::Full).await.says("cp /bin/true $D/work; $D/work/true").await;
    });
}

#[test]
fn the_nodes_shared_memory_is_hidden_unless_shared() {
    on_node("mkdir /dev/shm/data", async || {
        for isolation in IN_NAMESPACES {
            let job = Job::new(isolation).await;
            assert_eq!(job.says("touch /dev/shm/own; ls /dev/shm").await, "own secmpi-test");
            for path in ["/dev/shm", "/dev/shm/data"] {
                assert!(job.sandbox.inspect(Path::new(path)).await.unwrap_err().to_string().contains("of its own"));
            }
            assert!(!job.sandbox.inspect(Path::new("/dev/shm/absent")).await.unwrap().is_enterable);
            Job::of(Spec { shares: vec!["/dev/shm/data".into()], ..spec(isolation) })
                .await
                .says("touch /dev/shm/data/x")
                .await;
            fs::remove_file("/dev/shm/data/x").unwrap();
            assert_eq!(entries("/dev/shm"), 1);
        }
    });
}

#[test]
fn a_network_file_system_is_read_only_but_for_its_shares() {
    on_node("echo input >server/file; mkdir server/inner; remote 'far away'; remote 'far away/inner'", async || {
        for isolation in ALL {
            let job = Job::of(Spec { shares: vec![here("far away/a")], ..spec(isolation) }).await;
            assert_eq!(job.says("cat far*/file").await, "input");
            for write in ["echo >>file", "touch new", "mkdir b/new", "touch inner/new", "touch a/../new", "rm file"] {
                job.refuses(&format!("cd far*; {write}"), denial(isolation)).await;
            }
            job.says(
                "echo out >'far away/a/result'; touch $D/tmp/x; mkdir -p local/d; touch local/x; ln -f local/x local/d",
            )
            .await;
            let place = async |name| job.sandbox.inspect(&here(name)).await.unwrap();
            let (closed, shared, local) = (place("far away/b").await, place("far away/a").await, place("local").await);
            assert_eq!(
                (closed.network.as_deref(), closed.is_shared, closed.is_enterable),
                (Some("fuse.sshfs"), false, true)
            );
            assert!(shared.is_shared && local.network.is_none());
            job.end().await;
            assert_eq!(fs::metadata("server/a/result").unwrap().len(), 4);
            assert!(refusal(Spec { shares: vec![here("absent")], ..spec(isolation) }).await.contains("cannot share"));
        }
    });
}

/// A job that leaves nothing, with `scratch/` as its `/tmp`.
fn leaving_nothing(isolation: Isolation) -> Spec {
    let workplace = Workplace {
        in_place: Some(here("absent")),
        scratch: vec![here("scratch")],
        lasting: vec![here("scratch/home")],
        temporary: None,
    };
    Spec { workplace, shares: vec![here("local/shared")], ..spec(isolation) }
}

/// The test's user makes these, since an overlay cannot copy what belongs to a user whom the job does not know.
fn fill_scratch() {
    for directory in ["scratch/home", "scratch/old", "local/shared"] {
        fs::create_dir_all(directory).unwrap();
    }
    fs::write("scratch/old/file", "the node's").unwrap();
}

#[test]
fn a_job_that_leaves_nothing_writes_only_to_its_own_directories_and_its_shares() {
    on_node("chmod 777 .; mkdir disk; mount -t tmpfs none disk", async || {
        fill_scratch();
        for isolation in ALL {
            let job = Job::of(leaving_nothing(isolation)).await;
            assert!(job.sandbox.leaves_nothing());
            for path in ["local/new", "disk/new", "scratch/home/new"] {
                job.refuses(&format!("touch {path}"), denial(isolation)).await;
            }
            // Without namespaces only its mode closes the parent, which does not stop root.
            if isolation != Isolation::Bare || !is_root() {
                job.refuses("cd -P $D/work; touch ../new", denial(isolation)).await;
            }
            job.says("touch local/shared/new $D/work/new $D/tmp/new; echo >/dev/null").await;
            assert_eq!(job.says("cat scratch/old/file").await, "the node's");
            if isolation == Isolation::Bare {
                job.refuses("touch scratch/new", denial(isolation)).await;
            } else {
                let changed = job.says("cd scratch; echo own >new; echo \\ too >>old/file; cat new old/file").await;
                assert_eq!(changed, "own the node's too");
            }
            job.end().await;
            assert_eq!(fs::read_to_string("scratch/old/file").unwrap(), "the node's");
            assert_eq!((entries("scratch"), entries("/dev/shm")), (2, 0));
            fs::remove_file("local/shared/new").unwrap();
        }
    });
}

/// A mount below the directory rules out an overlay, as an old kernel does.
#[test]
fn without_an_overlay_the_nodes_scratch_files_are_read_only() {
    on_node("mkdir -p scratch/disk; mount -t tmpfs none scratch/disk; echo mounted >scratch/disk/file", async || {
        fill_scratch();
        let job = Job::of(leaving_nothing(Isolation::Full)).await;
        assert_eq!(job.says("cd scratch; echo own >new; cat new disk/file old/file").await, "own mounted the node's");
        for path in ["old/file", "disk/new", "home/new"] {
            job.refuses(&format!("touch scratch/{path}"), "Read-only file system").await;
        }
        assert!(!Path::new("scratch/new").exists());
    });
}

#[test]
fn without_landlock_a_job_that_must_leave_nothing_is_refused_unless_all_is_shared() {
    on_node("mkdir local/shared", async || {
        remove_landlock();
        assert!(refusal(leaving_nothing(Isolation::Bare)).await.contains("--share /"));
        let all_shared = Spec { shares: vec!["/".into()], ..leaving_nothing(Isolation::Bare) };
        Job::of(all_shared).await.says("touch local/new").await;
    });
}

#[test]
fn shared_memory_is_as_large_as_the_nodes() {
    on_node("mount -o remount,size=1t /dev/shm", async || {
        assert_eq!(Job::new(Isolation::Full).await.says("df -h --output=size /dev/shm").await, "Size 1.0T");
    });
}

#[test]
fn a_container_cannot_make_it_writable_again() {
    on_node("remote far", async || {
        let job = Job::new(Isolation::Full).await;
        job.refuses("unshare -rm sh -c 'mount -o remount,bind,rw far; touch far/new'", "Read-only").await;
    });
}

#[test]
fn a_later_mount_does_not_appear() {
    on_node(LATER, async || {
        let job = Job::new(Isolation::Full).await;
        mount_later().await;
        job.says("touch later/new").await;
        assert!(Path::new("later/a").exists() && !Path::new("server/new").exists());
    });
}

#[test]
fn a_later_mount_ends_a_job_without_namespaces() {
    on_node(LATER, async || {
        let job = Job::new(Isolation::Bare).await;
        let process = job.start("sleep 1000").await;
        mount_later().await;
        assert!(job.sandbox.lost().await.contains("later (fuse.sshfs) was mounted while the job ran"));
        assert_eq!(process.wait().await, 137);
    });
}

#[test]
fn rdma_devices_do_not_open() {
    let class = "mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_0";
    on_node(&format!("{RDMA}; {class}"), async || {
        for isolation in ALL {
            let job = Job::new(isolation).await;
            if isolation == Isolation::Bare {
                job.refuses("cat /dev/infiniband/uverbs0", "Permission denied").await;
            } else {
                assert_eq!(job.says("find /dev/infiniband /sys/class -name uverbs0 -o -name mlx5_0").await, "");
            }
            job.refuses("cat /dev/nvidia-caps-imex-channels/channel0", "channel0: ").await;
            job.refuses("cat /dev/cxi0", "Permission denied").await;
            job.says("cat /dev/null").await;
            job.end().await;
        }
    });
}

/// Makes Landlock look absent to this thread and its children.
fn remove_landlock() {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut code = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_landlock_create_ruleset as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is valid during the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) }, 0);
}

#[test]
fn without_landlock_a_network_file_system_must_be_shared() {
    on_node("remote far", async || {
        remove_landlock();
        assert!(refusal(spec(Isolation::Bare)).await.contains("far (fuse.sshfs) may send files over the network"));
        Job::of(Spec { shares: vec![here("far")], ..spec(Isolation::Bare) }).await.says("touch far/new").await;
    });
}

#[test]
fn without_landlock_rdma_is_refused() {
    on_node(RDMA, async || {
        remove_landlock();
        assert!(refusal(spec(Isolation::Bare)).await.contains("sends data past the kernel"));
        assert_eq!(entries("/dev/shm"), 0);
    });
}
