//! A job over real verbs: Soft-RoCE between two emulated guests, which run Debian's generic kernel on this machine's files.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use secmpi_tests::{Job, PATIENCE, Run, Sandbox, assert_secret, eventually, repository};

const TIME_LIMIT: Duration = Duration::from_secs(900);
/// What the program's large message, put and get carry.
const PAYLOAD: usize = 12 << 20;
const ROCE_PORT: u16 = 4791;

/// The guests share one cable, which is a Unix socket, and have no other network.
fn boot(sandbox: &Sandbox, node: usize) -> Job {
    let kernel = PathBuf::from(std::env::var_os("SECMPI_TEST_SOFT_ROCE").expect("run make test-soft-roce"));
    let script = repository("tests/fabric/guest");
    let settings = format!("node={node} script={} work={}", script.display(), sandbox.path("").display());
    let is_server = if node == 0 { "on" } else { "off" };
    let mut qemu = sandbox.command("qemu-system-x86_64");
    qemu.words("-accel tcg -cpu max,-vaes -m 1024 -nodefaults -display none -serial stdio -no-reboot");
    qemu.arg("-kernel").arg(kernel.join("vmlinuz")).arg("-initrd").arg(kernel.join("initrd"));
    qemu.arg("-append").arg(format!("console=ttyS0 quiet panic=-1 mitigations=off {settings}"));
    qemu.words("-virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap");
    qemu.words(&format!("-netdev stream,id=cable,server={is_server},addr.type=unix,addr.path=cable"));
    qemu.words(&format!("-device virtio-net-pci,netdev=cable,romfile=,mac=52:54:00:00:00:0{}", node + 1));
    if node == 0 {
        qemu.words("-object filter-dump,id=capture,netdev=cable,file=cable.pcap");
    }
    qemu.start()
}

/// The bytes in the capture's RoCE packets, which are UDP over IPv4.
fn roce_bytes(capture: &[u8]) -> usize {
    let mut rest = &capture[24..];
    let mut total = 0;
    while let Some((header, after)) = rest.split_first_chunk::<16>() {
        let length = u32::from_le_bytes(header.as_chunks().0[2]) as usize;
        let Some((frame, after)) = after.split_at_checked(length) else { break };
        let is_udp = length > 38 && frame[12..14] == [8, 0] && frame[23] == 17;
        if is_udp && frame[36..38] == ROCE_PORT.to_be_bytes() {
            total += length;
        }
        rest = after;
    }
    total
}

#[test]
#[ignore = "it boots two guests under emulation; run make test-soft-roce"]
fn a_job_runs_over_verbs_shows_nothing_and_cannot_open_the_device() {
    let sandbox = Sandbox::new().with_program("markers.c");
    std::os::unix::fs::symlink(sandbox.installed("bin"), sandbox.path("bin")).unwrap();
    let mut first = boot(&sandbox, 0);
    assert!(eventually(PATIENCE, || sandbox.path("cable").exists()), "{}", first.finish());
    let _second = boot(&sandbox, 1);
    let console = first.finish_within(TIME_LIMIT);
    println!("{}", console.stdout);

    console.prints("fi_pingpong works").prints("outside the job: opened /dev/infiniband/uverbs0");
    console.prints("markers ok: 2 ranks on 2 hosts").prints("ended with status 0").prints("over the fabric verbs");
    for node in ["node0", "node1"] {
        console.prints(&format!("in the job: {node} can open no device"));
    }
    console.lacks("in the job: opened").lacks("UCX  WARN");
    let capture = fs::read(sandbox.path("cable.pcap")).unwrap();
    let carried = roce_bytes(&capture);
    println!("the capture has {} bytes, {carried} of them in RoCE packets", capture.len());
    assert!(carried > PAYLOAD);
    assert_secret(&capture, PAYLOAD);
}
