//! The SEV-SNP command line, as far as it can be checked without the hardware.

use std::io::Write;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use secmpi_glue::Child;
use serde_json::json;

use super::*;
use crate::files;
use crate::supervisor::qmp::Qmp;

const HOST_DATA: &str = "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=";

fn snp_arguments(fds: [RawFd; 4]) -> Vec<String> {
    let spec = Spec {
        nodes: 0..1,
        vcpus: 2,
        memory_mib: 256,
        from_disk: false,
        qemu: "qemu".into(),
        accelerator: Accelerator::Tcg,
        security: Security::Snp { host_data: [7; 32], processor: Generation::Genoa },
        owners: vec!["ab".repeat(32)],
        listen: Ipv4Addr::LOCALHOST,
        network: Network::Switch { capture: None },
        boot_timeout: Duration::MAX,
        watchdog: Duration::MAX,
        one_job: None,
    };
    let [monitor, console, reports, link] = fds;
    let agent = (spec.listen, 0).into();
    Launch {
        spec: &spec,
        index: 0,
        agent,
        cmdline: "quiet",
        restore: false,
        monitor,
        console,
        reports,
        link,
        mtu: 9000,
        tpm: None,
    }
    .arguments()
}

#[test]
fn an_snp_guest_is_measured_whole_and_has_no_disk() {
    let line = snp_arguments([3, 4, 5, 6]).join(" ");
    assert!(line.contains(&format!("policy=0x30000,kernel-hashes=on,host-data={HOST_DATA}")), "{line}");
    assert!(line.contains("-cpu EPYC-Genoa-v1 "), "{line}");
    assert!(line.contains("confidential-guest-support=snp") && !line.contains("-drive") && !line.contains("tpm"));
}

/// QEMU refuses to make an emulated guest confidential, so the machine is built without that one property.
#[test]
fn qemu_10_reads_the_snp_options_as_they_are_meant() {
    let (Some(qemu), Some(image)) = (env::var_os("SECMPI_TEST_QEMU10"), env::var_os("SECMPI_TEST_IMAGE")) else {
        let reason = "set SECMPI_TEST_QEMU10 to a qemu-system-x86_64 of version 10, and SECMPI_TEST_IMAGE to an image";
        return writeln!(std::io::stderr(), "SKIPPED qemu_10_reads_the_snp_options: {reason}").unwrap();
    };
    let state = tempfile::tempdir().unwrap();
    let node = state.path().join("node0");
    fs::create_dir(&node).unwrap();
    fs::write(state.path().join(FIRMWARE), vec![0; 1 << 20]).unwrap();
    for file in [KERNEL, INITRD, CMDLINE] {
        fs::copy(std::path::Path::new(&image).join(file), state.path().join(file)).unwrap();
    }
    let start = |without: &str| {
        let pairs = [(); 4].map(|()| UnixStream::pair().unwrap());
        let theirs = pairs.each_ref().map(|(_, theirs)| theirs);
        let arguments = snp_arguments(theirs.map(AsRawFd::as_raw_fd)).into_iter().map(|word| word.replace(without, ""));
        let child =
            Child::spawn(Command::new(&qemu).args(arguments).arg("-S"), &node.join(files::QEMU_LOG), &theirs).unwrap();
        let [monitor, others @ ..] = pairs.map(|(ours, _)| ours);
        (Qmp::connect(monitor), child, others)
    };
    let log = || files::tail(&node.join(files::QEMU_LOG)).join("\n");

    let (qmp, _qemu, _sockets) = start(",confidential-guest-support=snp");
    let mut qmp = qmp.unwrap_or_else(|_| panic!("{}", log()));
    for (property, value) in
        [("policy", json!(0x30000)), ("kernel-hashes", json!(true)), ("host-data", json!(HOST_DATA))]
    {
        assert_eq!(qmp.call("qom-get", json!({ "path": "/objects/snp", "property": property })).unwrap(), value);
    }
    assert!(start("").0.is_err());
    assert!(log().contains("sev-snp-guest: KVM required"), "{}", log());
}
