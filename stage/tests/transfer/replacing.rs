//! No file of the owner's is lost.

use secmpi_stage::State;

use crate::site::Site;

async fn checkpoint(step: &str) -> Site {
    let mut site = Site::new(2);
    site.sh("here", "mkdir ck; echo 8 > ck/n0; echo 8 > ck/n1");
    site.stage_in("ck").await;
    site.sh("n0 n1", step);
    site
}

#[tokio::test]
async fn a_whole_set_replaces_the_files_that_were_staged_in() {
    let mut site = checkpoint("echo 16 > ck/$0").await;
    site.fetch("ck").await;
    assert_eq!(site.here(), "ck/n0=16 ck/n1=16");
    assert_eq!(site.sh("here", "ls -A"), "ck\n");
}

#[tokio::test]
async fn the_inputs_of_a_job_that_failed_or_fell_short_are_kept() {
    for (state, patterns) in [(State::Failed, "ck"), (State::Succeeded, "ck absent")] {
        let mut site = checkpoint("echo torn > ck/n1").await;
        site.state = state;
        site.fetch(patterns).await;
        assert_eq!(site.here(), "ck/n0=8 ck/n1=torn secmpi-replaced-J/ck/n1=8");
    }
}

#[tokio::test]
async fn an_input_that_was_edited_meanwhile_is_kept() {
    let mut site = checkpoint("echo 16 > ck/$0").await;
    site.sh("here", "echo 9 > ck/n1");
    site.fetch("ck").await;
    assert_eq!(site.here(), "ck/n0=16 ck/n1=16 secmpi-replaced-J/ck/n1=9");
    site.says("moved 1 file of yours to secmpi-replaced-J/");
}

#[tokio::test]
async fn a_set_that_lacks_a_node_goes_beside_until_it_is_whole() {
    let mut site = checkpoint("echo 16 > ck/$0").await;
    site.from = vec![0];
    assert_eq!(site.fetch("ck").await.files[0].path, "secmpi-incomplete-J/ck/n0");
    assert_eq!(site.here(), "ck/n0=8 ck/n1=8 secmpi-incomplete-J/ck/n0=16");
    site.says("lack the files of a node, so they are in secmpi-incomplete-J/");
    site.from = vec![0, 1];
    site.fetch("ck").await;
    assert_eq!(site.here(), "ck/n0=16 ck/n1=16 secmpi-incomplete-J/ck/n0=16");
}

#[tokio::test]
async fn an_incomplete_set_adds_no_step_to_a_checkpoint() {
    let mut site = checkpoint("echo 16 > ck/later-$0").await;
    site.from = vec![1];
    site.fetch("").await;
    assert_eq!(site.here(), "ck/n0=8 ck/n1=8 secmpi-incomplete-J/ck/later-n1=16");
}

#[tokio::test]
async fn each_copy_from_a_running_job_stands_alone() {
    let mut site = Site::new(2);
    site.state = State::Unsettled;
    for step in 1..=3 {
        site.sh("n0 n1", &format!("mkdir -p ck; echo {step} > ck/all"));
        site.fetch("ck").await;
    }
    assert_eq!(site.here(), "ck/all=1 secmpi-incomplete-J.2/ck/all=3 secmpi-incomplete-J/ck/all=2");
}

#[tokio::test]
async fn a_rerun_gets_its_names_and_the_last_runs_results_are_kept() {
    let mut site = Site::new(2);
    site.sh("here", "mkdir results; cd results; echo old > out; echo old > out.n1; echo 1 > same; echo mine > notes");
    site.sh("n0 n1", "mkdir results; echo $0 > results/out; echo 1 > results/same; touch -d @5 results/same");
    assert_eq!(site.fetch("results").await.files.len(), 3);
    assert_eq!(
        site.here(),
        "results/notes=mine results/out.n1=n1 results/out=n0 results/same=1 \
         secmpi-replaced-J/results/out.n1=old secmpi-replaced-J/results/out=old"
    );
    assert_eq!(site.sh("here", "stat -c %Y results/same"), "5\n");
}

#[tokio::test]
async fn a_failure_among_the_renames_takes_them_all_back() {
    let mut site = Site::new(1);
    // This name fits below the node's directory, and is too long for Linux below the owner's.
    let room = 4095 - site.path("n0").as_os_str().len() - "/z/".len();
    let name: String = (1..=room).map(|at| if at % 200 == 0 && at < room { '/' } else { 'x' }).collect();
    site.sh("n0", &format!("echo new > a; mkdir -p $(dirname z/{name}); touch z/{name}"));
    site.sh("here", "echo old > a");
    let error = site.try_fetch("").await.unwrap_err();
    assert!(format!("{error:#}").contains("too long"), "{error:#}");
    assert_eq!(site.sh("here", "ls -A; cat a"), "a\nold\n");
}
