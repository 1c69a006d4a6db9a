//! One job with its fault, and what must hold whatever became of it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use secmpi_tests::{Mpi, Outcome, Run};
use serde_json::Value;

use super::fault::{Case, Fault};
use crate::site::{DESK, Site, checkpoint};

const LAST_STEP: u32 = 32;
/// What the owner has beside the checkpoint. The first is a result of an earlier run.
const OWNERS: [&str; 3] = ["results/0", "results/notes", "thesis"];

static VERSION_5: LazyLock<Option<Mpi>> = LazyLock::new(Mpi::version_5);
/// The digests of what `./steps` must write.
static RIGHT: LazyLock<[(String, String); 4]> = LazyLock::new(|| {
    let pattern = |offset: u32, seed: u32| ((offset + seed * 7919).wrapping_mul(2_654_435_761) >> 24) as u8;
    let result = |rank| digest(Vec::from_iter((0..1 << 20).map(|offset| pattern(offset, LAST_STEP + rank))));
    let files = [0, 1].map(|rank| [("ck", digest(checkpoint(LAST_STEP, rank))), ("results", result(rank))]);
    std::array::from_fn(|at| (format!("{}/{}", files[at / 2][at % 2].0, at / 2), files[at / 2][at % 2].1.clone()))
});

fn digest(bytes: impl AsRef<[u8]>) -> String {
    secmpi_wire::sha256(bytes.as_ref()).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The owner works in `disk`, which holds the job's record too.
fn secmpi(site: &Site, words: &str) -> std::process::Command {
    site.command(&format!("-C disk SECMPI_HOME={} secmpi {words}", site.lab.sandbox.path("disk/.home").display()))
}

/// The owner's files with their digests, and the receipt.
fn look(site: &Site) -> (BTreeMap<String, String>, Option<Value>) {
    let script = "cd disk; find . -type f ! -name steps -exec sha256sum {} +; echo; cat receipt.json";
    let seen = site.command("sh -c").arg(script).run().stdout;
    let (files, receipt) = seen.split_once("\n\n").unwrap();
    let files = files.lines().map(|line| (line[68..].to_owned(), line[..64].to_owned())).collect();
    (files, (!receipt.is_empty()).then(|| serde_json::from_str(receipt).unwrap()))
}

/// Returns how each command ended.
pub fn run(case: &Case) -> String {
    let site = if case.is_standing { Site::standing() } else { Site::with_logins() };
    let system = Mpi::system();
    let staging = site.add_steps(case.is_version_5.then(|| VERSION_5.as_ref()).flatten().unwrap_or(&system));
    OWNERS.iter().for_each(|name| drop(site.lab.sandbox.write(name, name)));
    std::fs::create_dir(site.lab.sandbox.path("disk")).unwrap();
    if matches!(case.fault, Fault::OwnersDisk) {
        site.lab.admin(DESK, "mount -n -t tmpfs -o size=64m none disk");
    }
    let furnish = "cp -a steps ck results thesis disk; test ! -d ~/.config/secmpi || cp -a ~/.config/secmpi disk/.home";
    site.command("sh -ec").arg(furnish).run().succeeds();

    let flags = format!("{} {} {staging} --stage-out ck --stage-out results", site.nodes(), case.flags());
    let mut job = secmpi(&site, &format!("run {flags} --receipt receipt.json nice ./steps {}", LAST_STEP - 8)).start();
    if !case.after.is_empty() {
        job.await_line(case.after);
    }
    std::thread::sleep(case.delay);
    let mut story = case.fault.inject(&site, &mut job);
    let mut outcome = job.finish();
    case.fault.heal(&site);

    let mut shown = String::new();
    for next in ["attach", "stop --force", ""] {
        story += &format!(" {}", outcome.code.unwrap());
        shown += &outcome.stdout;
        let (files, receipt) = look(&site);
        let is_kept = files.keys().any(|name| name.starts_with(".home/jobs/") && name.ends_with(".json"));
        judge(&outcome, &shown, &files, receipt.as_ref(), !next.is_empty());
        if !is_kept {
            let has_succeeded = receipt.is_some_and(|receipt| receipt["exit_status"] == 0);
            outcome.check(has_succeeded || !case.is_harmless(), "success after a harmless fault");
            let is_partial =
                |name: &&String| name.contains(".secmpi-partial-") && name.contains('/') && !name.starts_with(".home");
            outcome.check(!has_succeeded || !files.keys().any(|name| is_partial(&name)), "no partial file");
            break;
        }
        outcome.check(!next.is_empty(), "the job to be given up");
        outcome = secmpi(&site, next).run();
        outcome.lacks("cannot stage out");
    }
    site.assert_hosts_are_clean();
    story
}

/// `is_verdict` if the command's status is the job's.
fn judge(outcome: &Outcome, shown: &str, files: &BTreeMap<String, String>, receipt: Option<&Value>, is_verdict: bool) {
    let check = |holds, expected: &str| _ = outcome.check(holds, &format!("{expected}, with {files:#?}"));
    let stated = receipt.map(|receipt| receipt["exit_status"].as_i64().unwrap() as i32);
    if let Some((_, rest)) = outcome.stderr.split_once(" ended with status ") {
        let said = rest.split(' ').next().unwrap().parse().ok();
        check(said == stated, "the last line and the receipt to agree");
        // A signal may end the command after its last line.
        check(said == outcome.code || outcome.code > Some(128), "the last line and the status to agree");
    }
    check(!is_verdict || outcome.code != Some(0) || stated == Some(0), "a clean receipt with status 0");
    outcome.lacks("CORRUPT").lacks("authentication").lacks("panicked");

    let is_right = |(name, digest): &(String, String)| files.get(name) == Some(digest);
    if stated == Some(0) {
        check(RIGHT.iter().all(is_right), "whole and right results");
        let listed = receipt.unwrap()["staged_out"].as_array().unwrap();
        let is_listed = |(name, digest): &(String, String)| {
            listed.iter().any(|it| it["path"] == **name && it["sha256"] == **digest)
        };
        check(RIGHT.iter().all(is_listed), "them in the receipt");
        for rank in 0..2 {
            let steps = (9..=LAST_STEP).map(|step| format!("rank {rank} did step {step}\n"));
            let mut lines = steps.chain([format!("rank {rank} saved step {LAST_STEP}\n")]);
            check(lines.all(|line| shown.contains(&line)), "all of the output");
        }
    }

    let has = |text: &str| files.values().any(|found| *found == digest(text));
    check(OWNERS.iter().all(|name| has(name)), "every file of the owner's");
    let is_advanced = RIGHT.iter().filter(|(name, _)| name.starts_with("ck")).all(is_right);
    check(is_advanced || (0..2).all(|rank| has(&checkpoint(8, rank))), "a whole checkpoint");
}
