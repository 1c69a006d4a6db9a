//! The manual stays true: its commands print what it shows, and its links lead somewhere.
//!
//! The guides to Azure and to enclave VMs are followed in `cloud.rs` and `vm/manual.rs`, which have their set-up.

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;
use secmpi_local::TCTI;
use secmpi_tests::{Lab, Page, Run, Sandbox, optional, repository};

/// An amount of data, in any unit.
const AMOUNT: &str = r"[\d.]+ (bytes|[KMG]iB)";
/// A time or a share of the time, as a profiler prints it.
const PROFILED: &str = r"\b\d+\.\d\d\b";
const PERF_SECTION: &str = "perf";
const OWN_PYTHON_SECTION: &str = "Bringing your own environment";

fn follow(page: &str) {
    Page::new(page, &Sandbox::unprivileged()).follow();
}

#[test]
fn the_tutorial_prints_what_it_shows() {
    follow("docs/guides/tutorial.md");
}

#[test]
fn the_other_pages_that_need_one_machine_print_what_they_show() {
    follow("README.md");
    for guide in ["install", "files", "troubleshooting", "fabrics"] {
        follow(&format!("docs/guides/{guide}.md"));
    }
}

#[test]
fn the_reference_pages_print_what_they_show() {
    for page in ["attestation", "compatibility", "policies", "receipts", "running", "sandbox", "transport", "volumes"] {
        follow(&format!("docs/reference/{page}.md"));
    }
}

#[test]
fn the_guide_to_ssh_hosts_prints_what_it_shows() {
    const OWN_MACHINE: usize = 2;
    let lab = Lab::with_tpms(Sandbox::unprivileged(), 3);
    let Some(_servers) = lab.serve_ssh() else { return };
    let sandbox = &lab.sandbox;
    sandbox.write("../home/.ssh/config", fs::read(sandbox.path("ssh_config")).unwrap());
    sandbox.write("../home/.bashrc", format!("export SECMPI_TPM={TCTI}\n"));
    sandbox.command("openssl").words("x509 -inform der -in maker.der -out maker.pem").run().succeeds();
    Page::new("docs/guides/clusters.md", sandbox).follow_in(|| lab.command(OWN_MACHINE, "bash"));
}

#[test]
fn the_guide_to_the_service_prints_what_it_shows() {
    // In a host of its own, the service's usual port is free, and the service ends with the test.
    let lab = Lab::new(Sandbox::unprivileged(), 1);
    Page::new("docs/guides/service.md", &lab.sandbox).follow_in(|| lab.command(0, "bash"));
}

#[test]
fn the_guide_to_debugging_prints_what_it_shows() {
    let sandbox = Sandbox::unprivileged();
    let page = Page::new("docs/guides/debugging.md", &sandbox).varying(&[AMOUNT, PROFILED, r" \d:\d\d:\d\d"]);
    page.sections(|heading| heading != PERF_SECTION).follow();
}

#[test]
#[ignore = "needs perf, and a kernel that lets users run it; run make test-applications"]
fn perf_profiles_a_job_as_the_guide_shows() {
    let sandbox = Sandbox::unprivileged();
    let page = Page::new("docs/guides/debugging.md", &sandbox).varying(&[AMOUNT, PROFILED]);
    page.sections(|heading| heading == PERF_SECTION).follow();
}

#[test]
fn the_guide_to_containers_prints_what_it_shows() {
    let Some(apptainer) = optional("SECMPI_TEST_APPTAINER", "Apptainer") else { return };
    let sandbox = Sandbox::unprivileged();
    let path = format!("{}:{}:/usr/bin:/bin:/usr/sbin", sandbox.installed("bin").display(), apptainer.display());
    let shell = || {
        let mut bash = sandbox.command("bash");
        bash.env("PATH", &path).env("APPTAINER_BIND", "/usr,/etc/alternatives");
        bash
    };
    // The image borrows the node's /usr, as those do that use the site's MPI.
    let build = "mkdir -p root/usr root/etc/alternatives; cp -P /bin /lib /lib64 root; cp /etc/ld.so.cache root/etc
        env -u APPTAINER_BIND apptainer build app.sif root";
    shell().args(["-ec", build]).run().succeeds();
    Page::new("docs/guides/containers.md", &sandbox).follow_in(shell);
}

#[test]
fn the_guide_to_python_prints_what_it_shows() {
    let sandbox = Sandbox::unprivileged();
    Page::new("docs/guides/python.md", &sandbox).sections(|heading| heading != OWN_PYTHON_SECTION).follow();
}

#[test]
#[ignore = "downloads from PyPI; run make test-applications"]
fn a_python_environment_runs_from_a_volume_as_the_guide_shows() {
    let sandbox = Sandbox::unprivileged();
    let shell = || {
        let mut bash = sandbox.command("bash");
        let leads_to_pypi = |name: &str| name.starts_with("PIP_") || name.to_lowercase().ends_with("_proxy");
        bash.envs(std::env::vars().filter(|(name, _)| leads_to_pypi(name)));
        bash
    };
    Page::new("docs/guides/python.md", &sandbox).varying(&[r"put \d+ files.* at"]).follow_in(shell);
}

#[test]
#[ignore = "needs PyTorch; run make test-applications"]
fn the_guide_to_pytorch_prints_what_it_shows() {
    Page::new("docs/guides/pytorch.md", &Sandbox::unprivileged()).varying(&[AMOUNT]).follow();
}

/// The names by which links reach a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let headings = text.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches('#').trim());
    let is_kept = |character: char| character.is_alphanumeric() || " -_".contains(character);
    headings
        .map(|heading| heading.to_lowercase().replace(|character| !is_kept(character), "").replace(' ', "-"))
        .collect()
}

/// All Markdown files of the source tree, which need not be a git checkout.
fn pages_below(directory: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_source = !name.starts_with('.') && name != "build" && name != "target";
        if is_source && entry.file_type().unwrap().is_dir() {
            pages.extend(pages_below(&entry.path()));
        } else if name.ends_with(".md") {
            pages.push(entry.path());
        }
    }
    pages
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let pages = pages_below(&repository(""));
    let link = Regex::new(r"\]\(([^):#]*)#?([^):]*)\)").unwrap();
    let mut broken = Vec::new();
    for page in &pages {
        for found in link.captures_iter(&fs::read_to_string(page).unwrap()) {
            let (whole, [file, anchor]) = found.extract();
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !anchor.is_empty() && !anchors(&target).iter().any(|name| name == anchor) {
                broken.push(format!("{}: {whole}", page.display()));
            }
        }
    }
    assert!(pages.contains(&repository("docs/guides/tutorial.md")));
    assert_eq!(broken, [""; 0]);
}
