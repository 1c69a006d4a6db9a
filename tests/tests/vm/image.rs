//! Building and measuring images.

use std::fs;
use std::process::Command;

use secmpi_tests::{Run, Sandbox, which};
use serde_json::Value;

use crate::guests::{PLAIN_OPTIONS, Slowly, cache, image_build, plain_image, user_with};

#[test]
#[ignore = "make test-vm"]
fn another_user_rebuilds_the_same_image_from_its_lock() {
    let user = user_with(plain_image()).with_program("markers.c");
    // Only the downloads, so the firmware is compiled anew.
    let copy = r#"mkdir "$0" && cp --parents secmpi/packages/*.deb secmpi/firmware/*.xz "$0" && chmod -R a+rwX "$0""#;
    Command::new("sh").args(["-c", copy]).arg(user.path("cache")).current_dir(cache()).run().succeeds();
    let build = format!("umask 077; secmpi image build --out again --lock image/packages.lock {PLAIN_OPTIONS}");
    let mut command = user.command("sh");
    command.args(["-c", &build]).env("XDG_CACHE_HOME", user.path("cache")).env("TZ", "Asia/Tokyo");
    command.slowly().succeeds().says("compiling the firmware");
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
    let oracle = which("sev-snp-measure").expect("`make test-vm` puts sev-snp-measure on PATH");
    let sandbox = Sandbox::new();
    let mut measure = sandbox.secmpi("image measure --json --vcpus 1,64 --image");
    let ours = measure.arg(plain_image()).slowly();
    let ours: Value = serde_json::from_str(&ours.succeeds().stdout).unwrap();
    for (vcpus, processor, model) in
        [("1", "milan", "Milan-v2"), ("64", "milan", "Milan-v2"), ("64", "genoa", "Genoa-v1"), ("1", "turin", "Turin")]
    {
        let mut theirs = Command::new(&oracle);
        theirs
            .current_dir(plain_image())
            .words(&format!("--mode snp --vcpu-type EPYC-{model} --kernel vmlinuz --initrd initrd"));
        theirs.args(["--vcpus", vcpus, "--append", &fs::read_to_string(plain_image().join("cmdline")).unwrap()]);
        let theirs = theirs.words("--ovmf firmware.fd").run();
        assert_eq!(ours["snp_measurements_by_processor"][processor][vcpus], theirs.succeeds().stdout.trim());
    }
    assert_eq!(ours["snp_measurements"], ours["snp_measurements_by_processor"]["milan"]);
}

#[test]
#[ignore = "make test-vm"]
fn only_the_images_own_firmware_gets_a_confidential_policy() {
    let user = user_with(plain_image());
    let commands = ["image measure --image image", "policy init --image image --"];
    for command in commands.map(|command| format!("{command} --vcpus 1")) {
        let own = user.secmpi(&format!("{command} --snp-firmware image/firmware.fd")).slowly();
        own.succeeds().prints("minimum = \"confidential\"").prints("snp_firmware = \"secmpi-1\"");
        // It has a place for the hashes, and differs only in a byte of its blank start.
        let mut other = fs::read(user.path("image/firmware.fd")).unwrap();
        other[0] ^= 1;
        user.write("other.fd", other);
        user.secmpi(&format!("{command} --snp-firmware other.fd")).slowly().fails().says("is not known to keep");
    }

    // As secmpi 0.1.0 built it.
    let older = r#"rm firmware.fd hashes; sed -i -E '/^("?firmware|hashes)/d' image.toml"#;
    Command::new("sh").args(["-ec", older]).current_dir(user.path("image")).run().succeeds();
    user.secmpi("image measure --image image --vcpus 1").slowly().fails().says("build it again");
    user.secmpi("image measure --image image")
        .slowly()
        .succeeds()
        .prints("pcrs.11")
        .says("give --root or --provider-root");
    let make_root = "req -x509 -newkey rsa:2048 -nodes -subj /CN=root -keyout root.key -out root.pem";
    user.command("openssl").words(make_root).run().succeeds();
    for option in ["--root", "--provider-root"] {
        user.secmpi(&format!("image measure --image image {option} root.pem"))
            .slowly()
            .succeeds()
            .lacks("admits no node");
    }
}

#[test]
#[ignore = "make test-vm"]
fn policies_for_nitrotpm_and_tdx_hold_the_predictions_and_never_confidential() {
    let sandbox = Sandbox::new();
    let measure = |words: &str| sandbox.secmpi(&format!("image measure {words} --image")).arg(plain_image()).slowly();
    let values: Value = serde_json::from_str(&measure("--json").succeeds().stdout).unwrap();
    let tdx = format!("--tdx-mrtd {0} --tdx-rtmr0 {0} --tdx-chip {1}", "ab".repeat(48), "cd".repeat(16));
    for (options, kind, index) in [("--aws-instance i-01,i-02", "nitro_pcrs", "4"), (&tdx, "rtmrs", "1")] {
        let policy = measure(options);
        policy.succeeds().prints(&format!("{kind}.{index} = {}", values[kind][index])).lacks("admits no node");
        sandbox.write("policy.toml", &policy.stdout);
        sandbox.secmpi("policy check policy.toml").run().succeeds().prints("minimum measured").lacks("warning");
    }
}

#[test]
#[ignore = "make test-vm"]
fn an_image_is_built_once_each_refusal_has_been_followed() {
    // This fills the cache.
    plain_image();
    let sandbox = Sandbox::new();
    let source = sandbox.write("mine.c", "int main(void) { return 0; }");
    sandbox.command("cc").arg(source).words("-o mine -Wl,--no-as-needed -l:libfuse3.so.3").run().succeeds();
    let build = |options: &str| image_build(&sandbox, options).slowly();
    build("--out .").fails().says("name a new or empty directory");
    build("--out new --add mine=/tmp/").fails().says("somewhere else, such as /opt");
    build("--out new --add mine=/init").fails().says("add your file under another name");
    build("--out new --add mine=/opt/").fails().says("needs libfuse3.so.3").says("--package");
    build("--out new --add mine=/opt/ --package libfuse3-3").succeeds();
}

#[test]
fn bad_requests_are_refused_before_any_work() {
    let sandbox = Sandbox::new();
    sandbox.write("thesis/draft", "years of work");
    sandbox.secmpi("image build --out thesis").run().fails().says("holds files that are not an image's");
    sandbox.secmpi("image build --out new --add absent").run().fails().says("cannot add absent");
    sandbox.secmpi("image build --out new --add thesis/draft=/init").run().fails().says("belongs to the guest itself");
    sandbox.secmpi("image measure --image thesis").run().fails().says("is not an image");
    sandbox.secmpi("vm up --nodes 0 --image thesis --cluster c").run().fails().says("1..=254");
    sandbox
        .secmpi("vm up --nodes 1 --image thesis --cluster c --accel tcg --platform snp")
        .run()
        .fails()
        .says("SEV-SNP");
    for (words, cause) in [
        ("--host a --capture file", "cannot be used with"),
        ("--rsh ssh", "need --host"),
        ("--bridge ../lo", "name of a network device"),
        ("--host a --rsh false", "host a: cannot run"),
    ] {
        sandbox.secmpi(&format!("vm up --image thesis --cluster c {words}")).run().fails().says(cause);
    }
    sandbox.secmpi("vm list --cluster thesis").run().fails().says("not running");
    sandbox.secmpi("vm down --cluster thesis").run().succeeds().says("has no guests");
    assert!(sandbox.path("thesis/draft").exists());
}
