//! Each test provokes refusals of `secmpi vm`, and does as they say until guests run.

use std::process::Command;

use secmpi_tests::{Lab, Run, Sandbox};

use crate::guests::{Guests, SLOW, Slowly, image_build, plain_image, up, user_with};

#[test]
#[ignore = "make test-vm"]
fn a_guest_runs_once_each_refused_option_is_changed_as_advised() {
    let lab = Lab::new(user_with(plain_image()), 1);
    let secmpi = |words: &str| lab.command(0, "secmpi").words(words).words("--cluster cluster").slowly();
    let up = |options: &str| secmpi(&format!("vm up --image image --accel tcg --memory 512M {options}"));

    up("--platform snp --cpu max").fails().says("--cpu need --platform hafnium");
    up("--platform snp").fails().says("--platform tpm simulates an enclave");
    up("--platform tpm --network passt --bridge br0").fails().says("--bridge is for --network tap only");
    up("--platform tpm --network passt").fails().says("give --listen another address of this host");
    up("--platform tpm --network passt --listen 0.0.0.0").fails().says("--listen takes the one address");
    up("--platform tpm --network passt --listen 192.0.2.7").fails().says("--listen takes an address of this host");

    let addresses = lab.command(0, "hostname").arg("-I").run();
    let address = addresses.succeeds().stdout.split_whitespace().next().unwrap();
    up(&format!("--platform tpm --network passt --listen {address}")).succeeds();
    secmpi("shell -c hostname").succeeds().prints("node0");
    secmpi("vm down").succeeds();
    lab.assert_nothing_left();
}

#[test]
#[ignore = "make test-vm"]
fn an_image_with_its_owner_built_in_runs_without_the_option() {
    let guests = Guests(Sandbox::new());
    let owner = &guests.0;
    let key = owner.secmpi("attest key").run().succeeds().stdout.trim().to_owned();
    image_build(owner, &format!("--owner {key} --out image")).slowly().succeeds();

    up(owner, &format!("--owner {key}")).slowly().fails().says("leave out --owner");
    up(owner, "").slowly().succeeds();
    guests.shell("cluster", "hostname").slowly().succeeds().prints("node0");
    guests.down();
}

#[test]
#[ignore = "make test-vm"]
fn the_list_shows_a_silent_guest_and_a_reset_restores_it() {
    let guests = Guests::up(user_with(plain_image()), "--watchdog 600");
    let qemu = guests.node(0)["pid"].to_string();
    let mut job = guests.0.secmpi("shell --cluster cluster --patience 15 -c").arg("echo begun; sleep 600").start();
    job.await_line_within("begun", SLOW);
    Command::new("kill").args(["-STOP", &qemu]).run().succeeds();
    job.finish_within(SLOW).fails().says("has sent no heartbeat").says("`secmpi vm list` shows its state");

    guests.0.secmpi("vm list --cluster cluster").run().prints("no heartbeat for");
    guests.reset("node0");
    guests.shell("cluster", "hostname").slowly().succeeds().prints("node0");
    guests.down();
}
