//! The images that the tests share, and clusters that end with their test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use secmpi_tests::{Outcome, Run, Sandbox, built, eventually};
use serde_json::Value;

/// Emulation on a busy machine is slow beyond any useful bound. This only turns a hang into a failure.
pub const SLOW: Duration = Duration::from_secs(900);

pub const AS_ON_A_CLOUD: &str = "--firmware /usr/share/ovmf/OVMF.fd";
pub const PLAIN_OPTIONS: &str = "--add markers";
const ROOT_OPTIONS: &str = "--add alltoall --root-jobs --module virtio_blk --module efivarfs --package schedtool";

pub trait Slowly {
    fn slowly(&mut self) -> Outcome;
}

impl Slowly for Command {
    #[track_caller]
    fn slowly(&mut self) -> Outcome {
        self.start().finish_within(SLOW)
    }
}

/// Downloads and the compiled firmware, kept between runs.
pub fn cache() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache")
}

/// Builds an image with the machine's own way to its mirror.
pub fn image_build(sandbox: &Sandbox, options: &str) -> Command {
    let mut command = sandbox.secmpi(&format!("image build {options}"));
    let for_apt = |name: &str| name == "APT_CONFIG" || name.to_lowercase().ends_with("_proxy");
    command.envs(std::env::vars().filter(|(name, _)| for_apt(name))).env("XDG_CACHE_HOME", cache());
    command
}

fn build(name: &str, program: &str, options: &str) -> PathBuf {
    let out = built("").join("tests").join(name);
    let sandbox = Sandbox::new().with_program(program);
    image_build(&sandbox, options).arg("--out").arg(&out).slowly().succeeds();
    out
}

pub fn plain_image() -> &'static Path {
    static IMAGE: OnceLock<PathBuf> = OnceLock::new();
    IMAGE.get_or_init(|| build("image", "markers.c", PLAIN_OPTIONS))
}

pub fn root_image() -> &'static Path {
    static IMAGE: OnceLock<PathBuf> = OnceLock::new();
    IMAGE.get_or_init(|| build("root-image", "alltoall.c", ROOT_OPTIONS))
}

/// An ordinary user with a copy of `image` as ./image.
pub fn user_with(image: &Path) -> Sandbox {
    let sandbox = Sandbox::unprivileged();
    Command::new("cp").arg("-r").arg(image).arg(sandbox.path("image")).run().succeeds();
    sandbox
}

pub fn up(sandbox: &Sandbox, options: &str) -> Command {
    let mut command = sandbox.command("nice");
    command.words("secmpi vm up --image image --cluster cluster --accel tcg --memory 512M").words(options);
    command
}

/// The guests of ./cluster.
pub struct Guests(pub Sandbox);

impl Guests {
    #[track_caller]
    pub fn up(sandbox: Sandbox, options: &str) -> Self {
        let guests = Self(sandbox);
        up(&guests.0, options).slowly().succeeds().says("node0: booting").says("simulated");
        guests
    }

    pub fn shell(&self, cluster: &str, script: &str) -> Command {
        let mut command = self.0.secmpi(&format!("shell --cluster {cluster} -c"));
        command.arg(script);
        command
    }

    #[track_caller]
    pub fn reset(&self, nodes: &str) {
        self.0.secmpi(&format!("vm reset --cluster cluster {nodes}")).slowly().succeeds();
    }

    /// What `vm list` says of a node.
    pub fn node(&self, index: usize) -> Value {
        let listing = self.0.secmpi("vm list --json --cluster cluster").run();
        serde_json::from_str::<Value>(&listing.succeeds().stdout).unwrap()[index].take()
    }

    pub fn await_stop(&self, index: usize) -> String {
        assert!(eventually(SLOW, || self.node(index)["state"] == "stopped"));
        self.node(index)["cause"].as_str().unwrap().to_owned()
    }

    /// Writes the directory `name` for a job on some of the nodes.
    pub fn part(&self, name: &str, nodes: &[usize]) {
        let whole = fs::read_to_string(self.0.path("cluster/cluster.toml")).unwrap();
        let entries: Vec<_> = whole.split("[[node]]").collect();
        let chosen: Vec<_> = [entries[0]].into_iter().chain(nodes.iter().map(|node| entries[node + 1])).collect();
        self.0.write(&format!("{name}/cluster.toml"), chosen.join("[[node]]"));
        for shared in ["policy.toml", "guests"] {
            std::os::unix::fs::symlink(format!("../cluster/{shared}"), self.0.path(name).join(shared)).unwrap();
        }
    }

    /// Ends the guests, and checks that they leave nothing.
    #[track_caller]
    pub fn down(&self) {
        self.0.secmpi("vm down --cluster cluster").run().succeeds();
        self.0.assert_nothing_left();
        assert_eq!(fs::read_dir(self.0.path("cluster")).unwrap().count(), 0);
    }
}

impl Drop for Guests {
    fn drop(&mut self) {
        let _ = self.0.secmpi("vm down --cluster cluster").output();
    }
}

/// The table of hashes for the `cmdline`, `initrd` and `vmlinuz` in `directory`, as QEMU makes it for SEV-SNP.
pub fn hashes(directory: &Path) -> Vec<u8> {
    let mut table = fs::read(plain_image().join("hashes")).unwrap();
    for (index, (name, end)) in [("cmdline", "\0"), ("initrd", ""), ("vmlinuz", "")].into_iter().enumerate() {
        let content = [fs::read(directory.join(name)).unwrap(), end.into()].concat();
        // The table and each entry begin with a GUID and a length.
        table[18 + index * 50 + 18..][..32].copy_from_slice(digest(&SHA256, &content).as_ref());
    }
    table
}

pub fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|window| window[0] == part[0] && window == part)
}
