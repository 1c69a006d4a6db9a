//! Building and measuring images.

use std::fs;
use std::process::Command;

use secmpi_tests::{Run, Sandbox, skip, which};
use serde_json::Value;

use crate::guests::{PLAIN_OPTIONS, Slowly, cache, image_build, plain_image, user_with};

#[test]
#[ignore = "make test-vm"]
fn another_user_rebuilds_the_same_image_from_its_lock() {
    let user = user_with(plain_image()).with_program("markers.c");
    Command::new("cp").arg("-r").arg(cache()).arg(user.path("cache")).run().succeeds();
    Command::new("chmod").words("-R a+rwX").arg(user.path("cache")).run().succeeds();
    let build = format!("umask 077; secmpi image build --out again --lock image/packages.lock {PLAIN_OPTIONS}");
    let mut command = user.command("sh");
    command.args(["-c", &build]).env("XDG_CACHE_HOME", user.path("cache")).env("TZ", "Asia/Tokyo").slowly().succeeds();
    user.command("diff").words("-rq image again").run().succeeds();
    assert!(
        fs::read_to_string(user.path("image/packages.lock")).unwrap().contains("name = \"openmpi-bin\"\nversion = ")
    );
}

#[test]
#[ignore = "make test-vm"]
fn a_package_that_differs_from_the_lock_is_refused() {
    let lock = fs::read_to_string(plain_image().join("packages.lock")).unwrap();
    let (before, after) = lock.split_once("sha256 = \"").unwrap();
    let sandbox = Sandbox::new();
    sandbox.write("lock", format!("{before}sha256 = \"{}{}", "0".repeat(64), &after[64..]));
    image_build(&sandbox, "--out image --lock lock").slowly().fails().says("does not have the SHA-256");
    sandbox.write("lock", lock.replacen("version = 1", "version = 2", 1));
    image_build(&sandbox, "--out image --lock lock").run().fails().says("has format version 2");
}

#[test]
#[ignore = "make test-vm"]
fn a_damaged_image_is_neither_measured_nor_started() {
    let user = user_with(plain_image());
    user.write("image/cmdline", "init=/bin/sh");
    user.secmpi("image measure --image image").run().fails().says("cmdline has changed");
    crate::guests::up(&user, "--nodes 1").run().fails().says("cmdline has changed");
}

#[test]
#[ignore = "make test-vm"]
fn the_snp_digest_is_that_of_sev_snp_measure() {
    let (Some(firmware), Some(oracle)) = (std::env::var_os("SECMPI_TEST_AMDSEV"), which("sev-snp-measure")) else {
        return skip("put sev-snp-measure on PATH, and set SECMPI_TEST_AMDSEV to an OVMF.amdsev.fd");
    };
    let sandbox = Sandbox::new();
    let mut measure = sandbox.secmpi("image measure --json --vcpus 1,64 --image");
    let ours = measure.arg(plain_image()).arg("--snp-firmware").arg(&firmware).slowly();
    let ours: Value = serde_json::from_str(&ours.succeeds().stdout).unwrap();
    for vcpus in ["1", "64"] {
        let mut theirs = Command::new(&oracle);
        theirs
            .current_dir(plain_image())
            .words("--mode snp --vcpu-type EPYC-Milan-v2 --kernel vmlinuz --initrd initrd");
        theirs.args(["--vcpus", vcpus, "--append", &fs::read_to_string(plain_image().join("cmdline")).unwrap()]);
        assert_eq!(ours["snp_measurements"][vcpus], theirs.arg("--ovmf").arg(&firmware).run().succeeds().stdout.trim());
    }
}

#[test]
#[ignore = "make test-vm"]
fn firmware_that_would_not_check_the_kernel_gets_no_snp_policy() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.secmpi("image measure --vcpus 1 --snp-firmware /usr/share/ovmf/OVMF.fd --image");
    command.arg(plain_image()).slowly().fails().says("checks kernel hashes");
}

#[test]
fn bad_requests_are_refused_before_any_work() {
    let sandbox = Sandbox::new();
    sandbox.write("thesis/draft", "years of work");
    sandbox.secmpi("image build --out thesis").run().fails().says("holds other files");
    sandbox.secmpi("image build --out new --add absent").run().fails().says("cannot add absent");
    sandbox.secmpi("image build --out new --add thesis/draft=/init").run().fails().says("belongs to the guest itself");
    sandbox.secmpi("image measure --image thesis").run().fails().says("is not an image");
    sandbox.secmpi("vm up --nodes 0 --image thesis --cluster c").run().fails().says("1..=254");
    sandbox
        .secmpi("vm up --nodes 1 --image thesis --cluster c --accel tcg --platform snp")
        .run()
        .fails()
        .says("SEV-SNP");
    sandbox.secmpi("vm list --cluster thesis").run().fails().says("not running");
    sandbox.secmpi("vm down --cluster thesis").run().succeeds().says("has no guests");
    assert!(sandbox.path("thesis/draft").exists());
}
