//! `secmpi cloud` against stand-ins for the clouds' commands, in a network that reaches nothing else.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use secmpi_attest::pcrs_of_every_image;
use secmpi_attest::synthetic::nitro::{self, Aws};
use secmpi_attest::synthetic::vtpm::{AzureHost, Google, Vtpm};
use secmpi_attest::synthetic::{Maker, STAND_INS_VARIABLE, save};
use secmpi_tests::{Job, Lab, Outcome, Page, Run, Sandbox, advice, advised_command, built, repository, skip, which};
use secmpi_wire::PublicKey;
use serde_json::{Value, json};

const PROVIDERS: [&str; 3] =
    ["gcp --zone us-central1-a", "azure --location westeurope", "aws --region us-east-2 --bucket mine"];
const DOWN: &str = "cloud down --cluster lab";
/// What another cluster has made.
const OTHERS: [&str; 4] = ["group", "image", "images", "instances"];

/// PCR 2 in the real quote of a host of Azure's whose firmware measures its own drivers.
const AZURE_DRIVERS: &str = "31bab2da1c9a8a6059eac59a4b7e5dec065190a834fce18beb34bf5ccd3e3443";

/// Three clouds' commands, and two nodes that can answer as any of those clouds' VMs do.
struct Sky {
    agents: Vec<Job>,
    addresses: String,
    lab: Lab,
    owners: [PublicKey; 1],
    aws: Aws,
    google: Google,
    amd: Maker,
}

/// What `secmpi image measure` would predict, given the values of the PCRs that depend on the image.
fn predicted<const N: usize>(kernel: [u8; N], initrd: [u8; N]) -> BTreeMap<u8, String> {
    let pcrs = pcrs_of_every_image().into_iter().chain([(4, kernel), (9, initrd)]);
    pcrs.map(|(index, value)| (index, hex::encode(value))).collect()
}

impl Sky {
    fn new() -> Self {
        let lab = Lab::new(Sandbox::synthetic(), 2);
        let sandbox = &lab.sandbox;
        let owner = sandbox.secmpi("attest key").run().succeeds().stdout.trim().to_owned();
        let owners = [owner.parse().unwrap()];
        let (aws, google, amd) = (Aws::default(), Google::default(), Maker::new(false));
        sandbox.write("vendors.pem", aws.root() + &google.root());
        sandbox.write("amd.pem", amd.roots());

        let booted = google.vm("my-project", &owners);
        let measured = json!({
            "pcrs": predicted(booted.pcr(4), booted.pcr(9)),
            "nitro_pcrs": predicted([4; 48], [9; 48]),
            "owners": owners,
        });
        sandbox.script("measure", &format!("echo '{measured}'"));
        sandbox.write("probe", fs::read(built("libexec/secmpi/secmpi-probe")).unwrap());
        sandbox.write("stand-in", fs::read(repository("tests/cloud/stand-in")).unwrap());
        let script = format!(
            r#"mkdir -p cloud image own/bin own/libexec/secmpi; echo disk >image/disk.img
             bin=$(dirname "$(command -v secmpi)")
             cp "$bin/secmpi" own/bin; cp measure own/libexec/secmpi/secmpi-image
             cp probe own/libexec/secmpi/secmpi-probe; chmod +x own/libexec/secmpi/secmpi-probe
             for part in bin/secmpi-agent libexec/secmpi/secmpi-volume lib; do ln -s "$bin/../$part" own/$part; done
             for tool in gcloud az aws qemu-img; do install stand-in own/bin/$tool; done
             for kind in {}; do touch cloud/$kind.secmpi0123456789ab; done"#,
            OTHERS.join(" ")
        );
        sandbox.command("sh").args(["-ec", &script]).run().succeeds();
        let agent = |node| {
            let serve = format!("{}=guest{node} secmpi-agent serve --at-boot --owner {owner}", nitro::VARIABLE);
            lab.serve(node, 7420, &serve)
        };
        let agents = (0..2).map(agent).collect();
        let addresses =
            lab.admin(0, "for node in node0 node1; do getent ahostsv4 $node | awk '{ print $1; exit }'; done").stdout;
        Self { agents, addresses, lab, owners, aws, google, amd }
    }

    fn set_vtpm(&self, node: usize, vtpm: &Vtpm) {
        save(vtpm, &self.lab.sandbox.path(&format!("guest{node}"))).unwrap();
    }

    /// Has both nodes answer as sound VMs of this cloud. On Azure, their hosts have different firmware.
    fn boot_on(&self, provider: &str) {
        for node in 0..2 {
            if provider.starts_with("aws") {
                let instance = self.aws.instance(&format!("i-0{node}"), &self.owners);
                save(&instance, &self.lab.sandbox.path(&format!("guest{node}"))).unwrap();
            } else if provider.starts_with("gcp") {
                self.set_vtpm(node, &self.google.vm("my-project", &self.owners));
            } else {
                let mut vtpm = Vtpm::on_azure(&self.amd, AzureHost::PatchedGenoa, &self.owners);
                if node == 1 {
                    vtpm.set_pcr(2, hex::FromHex::from_hex(AZURE_DRIVERS).unwrap());
                }
                self.set_vtpm(node, &vtpm);
            }
        }
    }

    fn secmpi(&self, words: &str) -> Command {
        let (sandbox, mut command) = (&self.lab.sandbox, self.lab.command(0, "own/bin/secmpi"));
        let _ = fs::rename(sandbox.path("calls"), sandbox.path("earlier-calls"));
        command.env("PATH", format!("{}:/usr/bin:/bin", sandbox.path("own/bin").display()));
        command.env("ADDRESSES", &self.addresses).env(STAND_INS_VARIABLE, ".").words(words);
        command
    }

    fn up(&self, provider: &str) -> Command {
        self.secmpi(&format!("cloud up --image image --cluster lab --allow 203.0.113.7 --provider {provider}"))
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.lab.sandbox.path(file)).unwrap_or_default()
    }

    /// The kinds of all things that exist.
    fn things(&self) -> Vec<String> {
        let names = self.lab.sandbox.path("cloud").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let mut kinds: Vec<String> =
            names.map(|name| name.to_str().unwrap().split('.').next().unwrap().into()).collect();
        kinds.sort();
        kinds
    }

    #[track_caller]
    fn assert_consoles_saved(&self) {
        for node in ["node0", "node1"] {
            assert!(self.read(&format!("lab/consoles/{node}.log")).starts_with("booting"));
        }
        fs::remove_dir_all(self.lab.sandbox.path("lab/consoles")).unwrap();
    }

    #[track_caller]
    fn assert_empty(&self, after: &Outcome) {
        let is_recorded = self.lab.sandbox.path("lab/cloud.json").exists();
        after.check(self.things() == OTHERS && !is_recorded, &format!("nothing of its own, not {:?}", self.things()));
    }
}

#[test]
fn each_cloud_gets_a_cluster_with_its_policy_and_loses_just_that() {
    let sky = Sky::new();
    let expected =
        [("measured", "\"my-project\""), ("confidential", "any_signed_paravisor = true"), ("measured", "\"i-01\"")];
    for (provider, (level, words)) in PROVIDERS.into_iter().zip(expected) {
        sky.assert_empty(sky.up(provider).arg("--dry-run").run().succeeds().prints("203.0.113.7/32"));
        sky.boot_on(provider);
        sky.up(provider).run().succeeds().says(&format!("2 nodes up, at the level {level}"));
        let mut check = sky.secmpi("policy check lab/policy.toml");
        check.env_remove(STAND_INS_VARIABLE).run().succeeds().prints(level).lacks("warning");
        assert!(sky.read("lab/policy.toml").contains(words) && sky.read("lab/cluster.toml").contains("node1"));
        sky.up(provider).run().fails().says("holds a cluster");
        sky.secmpi(DOWN).arg("--dry-run").run().succeeds().prints("delete");
        assert_ne!(sky.things(), OTHERS);
        if provider.starts_with("aws") {
            sky.secmpi("run --cluster lab true").run().succeeds().says("level measured");
            sky.secmpi(DOWN).env("ACCOUNT", "999").run().fails().says("account 999");
        }
        sky.assert_empty(sky.secmpi(DOWN).run().succeeds());
        sky.secmpi(DOWN).run().fails().says("has made nothing");
    }
}

#[test]
fn the_guide_to_azure_prints_what_it_shows() {
    let sky = Sky::new();
    sky.boot_on(PROVIDERS[1]);
    let sandbox = &sky.lab.sandbox;
    let shell = || {
        let mut bash = sky.lab.command(0, "bash");
        bash.env("PATH", format!("{}:/usr/bin:/bin", sandbox.path("own/bin").display()));
        bash.env("ADDRESSES", &sky.addresses).env(STAND_INS_VARIABLE, ".");
        bash
    };
    Page::new("docs/guides/azure.md", sandbox).varying(&["secmpi[0-9a-f]{12}"]).follow_in(shell);
    assert_eq!(sky.things(), OTHERS);
}

#[test]
fn whichever_call_fails_nothing_is_left_and_the_command_can_be_repeated() {
    let sky = Sky::new();
    for provider in PROVIDERS {
        sky.boot_on(provider);
        for step in 1.. {
            let outcome = sky.up(provider).env("FAIL_AT", step.to_string()).run();
            if sky.read("calls").lines().count() < step {
                outcome.succeeds().check(step > 8, "more steps");
                break;
            }
            sky.assert_empty(outcome.fails().says("the connection was lost"));
        }
        sky.secmpi(DOWN).env("FAIL_AT", "2").run().fails().says("the connection was lost");
        sky.assert_empty(sky.secmpi(DOWN).run().succeeds());

        sky.up(provider).arg("--keep").env("FAIL_AT", "8").run().fails().says("costs money until");
        assert_ne!(sky.things(), OTHERS);
        sky.up(provider).run().succeeds().says("an earlier `up`");
        sky.assert_empty(sky.secmpi(DOWN).run().succeeds());
    }
}

#[test]
fn a_failed_boot_shows_its_console() {
    let mut sky = Sky::new();
    sky.agents.pop();
    for provider in PROVIDERS {
        sky.assert_empty(sky.up(provider).words("--wait 0").run().fails().says("no disk found").lacks("\x1b"));
        sky.assert_consoles_saved();
    }
}

#[test]
fn a_refused_node_is_named_with_its_check_and_its_evidence_outlasts_the_cluster() {
    let sky = Sky::new();
    let mut with_a_driver = Vtpm::on_azure(&sky.amd, AzureHost::PatchedGenoa, &sky.owners);
    with_a_driver.set_pcr(2, [2; 32]);
    for (provider, vtpm, refusal) in [
        (PROVIDERS[0], sky.google.vm("another-project", &sky.owners), "the chip check failed"),
        (PROVIDERS[1], with_a_driver, "the pcr check failed: found PCR 2 = 0202"),
        (PROVIDERS[1], Vtpm::on_azure(&sky.amd, AzureHost::SampledMilan, &sky.owners), "found snp version 24"),
    ] {
        sky.boot_on(provider);
        sky.set_vtpm(1, &vtpm);
        sky.assert_empty(sky.up(provider).run().fails().says("node1").says(refusal).says("lab/report.json"));
        sky.assert_consoles_saved();
        let replay = sky.secmpi("attest verify --replay lab/report.json").run();
        replay.fails().prints("node0: accepted").prints("node1: refused").prints(refusal);
    }

    // The manual's way to accept older firmware knowingly.
    sky.up(PROVIDERS[1]).arg("--keep").run().fails().says("costs money until");
    let policy = sky.read("lab/policy.toml");
    let older = [("snp = 29", "snp = 24"), ("microcode = 222", "microcode = 219"), ("0b10010", "0")];
    sky.lab.sandbox.write("lab/policy.toml", older.iter().fold(policy, |text, (from, to)| text.replace(from, to)));
    sky.secmpi("attest verify --replay lab/report.json --policy lab/policy.toml").run().succeeds();
    sky.secmpi("run --cluster lab true").run().succeeds().says("level confidential");
    sky.assert_empty(sky.secmpi(DOWN).run().succeeds());
}

#[test]
fn a_cluster_whose_first_job_fails_is_deleted() {
    let sky = Sky::new();
    sky.boot_on(PROVIDERS[2]);
    sky.lab.sandbox.script("own/libexec/secmpi/secmpi-probe", "exit 1");
    sky.assert_empty(sky.up(PROVIDERS[2]).run().fails().says("MPI did not start"));
    let report: Value = serde_json::from_str(&sky.read("lab/report.json")).unwrap();
    assert!(report["nodes"][1]["verdict"].as_str().unwrap().starts_with("accepted as measured"), "{report}");
}

#[test]
fn a_dry_run_needs_no_account_and_shows_the_policy_and_its_level() {
    let sky = Sky::new();
    for (provider, level) in PROVIDERS.into_iter().zip(["measured", "confidential", "measured"]) {
        let logged_out = sky.up(provider).arg("--dry-run").env("LOGGED_OUT", "1").run();
        logged_out.succeeds().says("are not checked").prints("203.0.113.7/32").prints("pcrs.4 = ");
        sky.assert_empty(logged_out.prints(&format!("give the level {level}")));
        assert_eq!(sky.read("calls").lines().count(), 1, "only the login is asked about");
        let mut without_tools = sky.lab.command(0, "env");
        without_tools.words("PATH=/nonexistent own/bin/secmpi cloud up --dry-run --image image --cluster lab");
        let without_the_command = without_tools.words(&format!("--allow 203.0.113.7 --provider {provider}")).run();
        without_the_command.succeeds().says("install it").prints(&format!("give the level {level}"));
    }
    sky.up("azure --location a --nodes 4 --dry-run").run().fails().says("has 6 left");
}

#[test]
fn bad_input_is_refused_before_anything_is_made() {
    let sky = Sky::new();
    for (provider, cause) in [
        ("aws --region us-east-2", "--bucket"),
        ("gcp --zone file:///etc/passwd", "use letters"),
        ("gcp --zone a --machine e2-small", "only Google's N2D"),
        ("gcp --zone a --project 1234", "by its ID"),
        ("azure --location a --nodes 4", "need 8 vCPUs, and your quota for standardDCasv6Family in a has 6 left"),
        ("azure --location a --machine Standard_D2s_v5", "cannot have Standard_D2s_v5"),
    ] {
        sky.assert_empty(sky.up(provider).run().fails().says(cause));
    }
    sky.assert_empty(sky.up(PROVIDERS[0]).env("SECMPI_HOME", "another").run().fails().says("build it with --owner"));
    sky.lab.sandbox.write(
        "lab/cloud.json",
        r#"{"version": 1, "provider": "gcp", "id": "secmpi", "account": "a", "location": "b"}"#,
    );
    sky.secmpi(DOWN).run().fails().says("is damaged");
    assert_eq!(sky.things(), OTHERS);
}

#[test]
fn a_login_an_account_and_a_location_are_supplied_as_the_messages_say() {
    let sky = Sky::new();
    sky.boot_on(PROVIDERS[0]);
    let mut up = sky.up(PROVIDERS[0]);
    up.env("PROJECT", "").env("LOGGED_OUT", "1").run().fails().says("name one with --account");
    up.words("--account my-project").run().fails().says("please log in");
    let logged_out = sky.up(PROVIDERS[0]).arg("--dry-run").env("LOGGED_OUT", "1").run();
    let login = advice(&logged_out, "gcloud auth", &['`']);
    sky.lab.command(0, "env").words(&format!("LOGGED_OUT=1 ADDRESSES= own/bin/{login}")).run().succeeds();
    up.run().succeeds();
    sky.assert_empty(sky.secmpi(DOWN).run().succeeds());

    sky.up("azure --location a --nodes 4 --dry-run").run().fails().says("choose another --location");
    sky.up("azure --location roomy --nodes 4 --dry-run").run().succeeds().lacks("not checked");

    sky.boot_on(PROVIDERS[2]);
    let started = sky.up(PROVIDERS[2]).run();
    let mut down = sky.secmpi(advised_command(started.succeeds(), "cloud down"));
    down.env("ACCOUNT", "999").run().fails().says("set AWS_PROFILE");
    sky.assert_empty(down.env("AWS_PROFILE", "lab").run().succeeds());
}

/// Has the real command parse all that a start, a failed boot and an interrupted upload pass to it.
fn parsed_by(tool: &str, provider: &str) {
    let (variable, mut sky) = (format!("SECMPI_TEST_{}_PYTHON", tool.to_uppercase()), Sky::new());
    let Some(python) = std::env::var_os(&variable).filter(|_| which(tool).is_some()) else {
        return skip(&format!("install {tool}, and set {variable} to the Python that runs it"));
    };
    sky.agents.pop();
    let mut calls = String::new();
    for step in ["", "7"] {
        sky.up(provider).words("--wait 0").env("FAIL_AT", step).run().fails();
        calls += &sky.read("calls");
    }
    let mut parse = sky.lab.admin_command(0, "env");
    parse.env("PATH", std::env::var_os("PATH").unwrap()).arg(python).arg("-B").arg(repository("tests/cloud/parse.py"));
    parse
        .arg(tool)
        .arg(sky.lab.sandbox.write("all-calls", calls))
        .run()
        .succeeds()
        .prints(tool)
        .prints("all were parsed");
}

#[test]
#[ignore = "needs gcloud: `make test-cloud-arguments`"]
fn gcloud_parses_its_arguments() {
    parsed_by("gcloud", PROVIDERS[0]);
}

#[test]
#[ignore = "needs az: `make test-cloud-arguments`"]
fn az_parses_its_arguments() {
    parsed_by("az", PROVIDERS[1]);
}

#[test]
#[ignore = "needs aws: `make test-cloud-arguments`"]
fn aws_parses_its_arguments() {
    parsed_by("aws", PROVIDERS[2]);
}
