//! `secmpi cloud` against stand-ins for the clouds' commands, in a network that reaches nothing else.

use std::fs;
use std::process::Command;

use secmpi_attest::synthetic::nitro::{self, Aws};
use secmpi_attest::synthetic::{VENDORS_VARIABLE, save};
use secmpi_tests::{Job, Lab, Outcome, Run, Sandbox, repository, skip, which};

const PROVIDERS: [&str; 3] =
    ["gcp --zone us-central1-a", "azure --location westeurope", "aws --region us-east-2 --bucket mine"];
const DOWN: &str = "cloud down --cluster lab";
/// What another cluster has made.
const OTHERS: [&str; 4] = ["group", "image", "images", "instances"];

struct Sky {
    agents: Vec<Job>,
    addresses: String,
    lab: Lab,
}

impl Sky {
    /// Two nodes, whose agents answer as NitroTPM's instances do.
    fn new() -> Self {
        let (lab, aws) = (Lab::new(Sandbox::synthetic(), 2), Aws::default());
        let sandbox = &lab.sandbox;
        let owner = sandbox.secmpi("attest key").run().succeeds().stdout.trim().to_owned();
        sandbox.write("stand-in", fs::read(repository("tests/cloud/stand-in")).unwrap());
        let pcrs = |size| format!(r#"{{"4": "{}", "9": "{}"}}"#, "04".repeat(size), "09".repeat(size));
        let measured = format!(r#"{{"pcrs": {}, "nitro_pcrs": {}, "owners": ["{owner}"]}}"#, pcrs(32), pcrs(48));
        sandbox.script("measure", &format!("echo '{measured}'"));
        let script = format!(
            "mkdir -p cloud image own/bin own/libexec/secmpi; echo disk >image/disk.img
             cp \"$(command -v secmpi)\" own/bin; cp measure own/libexec/secmpi/secmpi-image
             for tool in gcloud az aws qemu-img; do install stand-in own/bin/$tool; done
             for kind in {}; do touch cloud/$kind.secmpi0123456789ab; done",
            OTHERS.join(" ")
        );
        sandbox.command("sh").args(["-ec", &script]).run().succeeds();
        sandbox.write("root.pem", aws.root());
        let agent = |node| {
            save(
                &aws.instance(&format!("i-0{node}"), &[owner.parse().unwrap()]),
                &sandbox.path(&format!("guest{node}")),
            )
            .unwrap();
            lab.serve(
                node,
                7420,
                &format!("{}=guest{node} secmpi-agent serve --at-boot --owner {owner}", nitro::VARIABLE),
            )
        };
        let addresses =
            lab.admin(0, "for node in node0 node1; do getent ahostsv4 $node | awk '{ print $1; exit }'; done").stdout;
        Self { agents: (0..2).map(agent).collect(), addresses, lab }
    }

    fn secmpi(&self, words: &str) -> Command {
        let (sandbox, mut command) = (&self.lab.sandbox, self.lab.command(0, "own/bin/secmpi"));
        let _ = fs::rename(sandbox.path("calls"), sandbox.path("earlier-calls"));
        command.env("PATH", format!("{}:/usr/bin:/bin", sandbox.path("own/bin").display()));
        command.env("ADDRESSES", &self.addresses).env(VENDORS_VARIABLE, "root.pem").words(words);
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
        sky.up(provider).run().succeeds().says("2 nodes up");
        sky.secmpi("policy check lab/policy.toml").run().succeeds().prints(level).lacks("warning");
        assert!(sky.read("lab/policy.toml").contains(words) && sky.read("lab/cluster.toml").contains("node1"));
        sky.up(provider).run().fails().says("holds a cluster");
        sky.secmpi(DOWN).arg("--dry-run").run().succeeds().prints("delete");
        assert_ne!(sky.things(), OTHERS);
        if provider.starts_with("aws") {
            sky.lab
                .sandbox
                .write("job.toml", format!("synthetic_vendors = ['root.pem']\n{}", sky.read("lab/policy.toml")));
            sky.lab
                .command(0, "secmpi")
                .words("run --cluster lab --policy job.toml true")
                .run()
                .succeeds()
                .says("level measured");
            sky.secmpi(DOWN).env("ACCOUNT", "999").run().fails().says("account 999");
        }
        sky.assert_empty(sky.secmpi(DOWN).run().succeeds());
        sky.secmpi(DOWN).run().fails().says("has made nothing");
    }
}

#[test]
fn whichever_call_fails_nothing_is_left_and_the_command_can_be_repeated() {
    let sky = Sky::new();
    for provider in PROVIDERS {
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
        assert!(sky.read("lab/console.log").starts_with("booting"));
    }
}

#[test]
fn bad_input_is_refused_before_anything_is_made() {
    let sky = Sky::new();
    for (provider, cause) in [
        ("aws --region us-east-2", "--bucket"),
        ("gcp --zone file:///etc/passwd", "use letters"),
        ("gcp --zone a --machine e2-small", "only Google's N2D"),
        ("gcp --zone a --project 1234", "by its ID"),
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
