//! The guide to enclave VMs, as it is written.

use std::fs;

use secmpi_tests::{Page, Run, Sandbox};
use serde_json::Value;

use crate::guests::{Slowly, image_build, plain_image};

/// Ends the guide's guests, even if the test fails before the guide does so.
struct Reader(Sandbox);

impl Drop for Reader {
    fn drop(&mut self) {
        let _ = self.0.secmpi("vm down --cluster c").output();
    }
}

#[test]
#[ignore = "make test-vm"]
fn the_guide_prints_what_it_shows_and_its_draft_has_the_images_measurements() {
    // This fills the cache, so that the build reports no download.
    plain_image();
    let Reader(sandbox) = &Reader(Sandbox::new());
    let builder = image_build(sandbox, "");
    let shell = || {
        let mut bash = sandbox.command("bash");
        bash.envs(builder.get_envs().filter_map(|(name, value)| Some((name, value?))));
        bash.env("SECMPI_VM_ACCEL", "tcg");
        bash
    };
    let varying = [r"[\d.]+ ?(s|MB|bytes|packages)\b", r"127\.0\.0\.1:\d+"];
    Page::new("docs/guides/vms.md", sandbox).varying(&varying).follow_in(shell);

    let draft = fs::read_to_string(sandbox.path("snp.toml")).unwrap();
    let measured = sandbox.secmpi("image measure --image image --json --vcpus 1,2,4,8,16,32,64,128").slowly();
    let measured: Value = serde_json::from_str(&measured.succeeds().stdout).unwrap();
    for processor in ["milan", "genoa", "turin"] {
        let digests = measured["snp_measurements_by_processor"][processor].as_object().unwrap();
        assert_eq!(digests.len(), 8);
        for (vcpus, digest) in digests {
            assert!(draft.contains(digest.as_str().unwrap()), "{processor} with {vcpus} vCPUs is not in\n{draft}");
        }
    }
    sandbox.secmpi("policy check snp.toml").run().succeeds().prints("confidential").lacks("warning");
}
