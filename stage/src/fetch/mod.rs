//! Fetching results. The nodes are surveyed, every name is decided, the files are copied to a place of their own, and
//! only then does anything of the owner's move.

mod commit;
mod merge;
mod partial_files;
mod pattern;
mod plan;
pub(crate) mod recording;
mod select;
mod survey;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secmpi_proto::text::counted;
use tokio::io::BufReader;

use self::merge::{Content, Item};
use self::partial_files::PartialFiles;
use self::pattern::Patterns;
use self::plan::Plan;
use self::select::FetchContext;
use self::survey::{Known, Survey};
use crate::content;
use crate::disk::{self, Disk, blocking};
use crate::file::{File, FileDigest};
use crate::file_system::{FileSystem, set_attributes};
use crate::nodes::{Nodes, ask, with_each};
use crate::progress::{Progress, summary};
use crate::protocol::{Answer, StagingRequest, send_list};
use crate::text::{cannot, shortened};

const FAILED: &str = "cannot stage out from";

pub struct Fetch<'a> {
    /// The nodes that can be reached. If that is not all, the set is incomplete.
    pub from: &'a [usize],
    /// Without any, every new or changed file is fetched.
    pub patterns: &'a [PathBuf],
    /// What was staged in.
    pub inputs: &'a [File],
    /// The `files` of the last fetch of this job.
    pub earlier: &'a [File],
    pub into: &'a Path,
    /// Refuses a directory below `into` that is on another file system, if no result may be written there.
    pub check_directory: &'a (dyn Fn(&Path) -> Result<()> + Sync),
    /// The job's short ID, for the names of what is put beside.
    pub label: &'a str,
    pub state: State,
}

/// How far the job's files can be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The job still runs, or was cut short: its files may be torn, or of mixed steps.
    Unsettled,
    /// Its processes ended by themselves, but not all well. The inputs that it changed may be the only good copies.
    Failed,
    Succeeded,
}

#[derive(Debug, Default)]
pub struct Results {
    /// The results as they stand below `into`, with those of earlier fetches that are still there.
    pub files: Vec<File>,
    /// The patterns that match nothing.
    pub unmatched: Vec<PathBuf>,
    /// What was asked for and could not be delivered, with why.
    pub omitted: Vec<String>,
    /// A short listing of the new or changed files that no pattern took.
    pub left_behind: Vec<String>,
}

/// After an error nothing of the owner's has changed, and this can be repeated. Otherwise all is synced to disk.
pub async fn fetch(nodes: &impl Nodes, fetch: Fetch<'_>) -> Result<Results> {
    let (patterns, known) = (Patterns::new(fetch.patterns)?, Known::new(fetch.inputs, fetch.earlier));
    let survey = |node| Survey::take(nodes, node, &patterns, &known);
    let surveys = with_each(nodes, fetch.from.iter().copied(), FAILED, survey).await?;
    let (is_settled, has_succeeded) = (fetch.state != State::Unsettled, fetch.state == State::Succeeded);
    let has_all = (0..nodes.count()).all(|node| fetch.from.contains(&node));
    let (into, label) = (std::path::absolute(Path::new(".").join(fetch.into))?, fetch.label.to_owned());
    let context = FetchContext { surveys, patterns, known, into, label, is_whole: has_all && is_settled };

    let make_plan = move || {
        let plan = plan::plan(&context);
        let elsewhere = partial_files::directories_elsewhere(&context.into, &plan.items);
        (context, plan, elsewhere)
    };
    let (context, plan, elsewhere) = blocking(make_plan).await;
    elsewhere.iter().try_for_each(|directory| (fetch.check_directory)(directory))?;

    let prepare = move || {
        PartialFiles::prepare(&context.into, &context.label, &plan.items)
            .map(|partial_files| (context, plan, partial_files))
    };
    let (context, mut plan, partial_files) = blocking(prepare).await?;

    let note = |line: &str| nodes.note(line);
    let progress = Progress::new(&note, "staging out", disk::sizes(plan.items.values().map(|item| &item.entry)).0);
    let mut shares = BTreeMap::<usize, Vec<_>>::new();
    for (name, item) in plan.items.iter().filter(|(_, item)| matches!(item.content, Content::File(_))) {
        shares.entry(item.node).or_default().push((name.as_path(), item));
    }
    let copy = |node| copy_from(nodes, node, &shares[&node], &partial_files, &progress);
    for (name, copied) in with_each(nodes, shares.keys().copied(), FAILED, copy).await?.into_iter().flatten() {
        accept(nodes, &mut plan, name, copied, is_settled)?;
    }

    let earlier = fetch.earlier.to_vec();
    let (results, notes) =
        blocking(move || conclude(&context, plan, &partial_files, earlier, has_all, has_succeeded)).await?;
    notes.iter().for_each(|line| nodes.note(line));
    Ok(results)
}

async fn copy_from(
    nodes: &impl Nodes,
    node: usize,
    share: &[(&Path, &Item)],
    partial_files: &PartialFiles,
    progress: &Progress<'_>,
) -> Result<Vec<(PathBuf, Answer<File>)>> {
    let stream = &mut BufReader::new(ask(nodes, node, StagingRequest::Read).await?);
    send_list(stream, share.iter().map(|(_, item)| &item.entry.path)).await?;
    let mut copies = Vec::new();
    for &(name, item) in share {
        let (path, entry) = (partial_files.files[name].waiting.clone(), item.entry.clone());
        let empty = Disk.create(&path).await.with_context(|| cannot("write", name))?;
        let received =
            content::receive(stream, empty, name, FileDigest::default(), |bytes| progress.add(bytes)).await?;
        let copied = match received {
            Ok((written, digest)) => {
                let settle = move || set_attributes(&Disk, &path, &entry).and_then(|()| written.sync_all());
                blocking(settle).await.with_context(|| cannot("write", name))?;
                Ok(digest.named(name))
            }
            Err(why) => Err(why),
        };
        copies.push((name.to_owned(), copied));
    }
    Ok(copies)
}

/// Puts in the plan what really came. Only a job that may still be writing can have changed it since the survey.
fn accept(nodes: &impl Nodes, plan: &mut Plan, name: PathBuf, copied: Answer<File>, is_settled: bool) -> Result<()> {
    let mut item = plan.items.remove(&name).expect("it was planned");
    let which = format!("{} on {}", item.entry.path.display(), nodes.name(item.node));
    let is_same = matches!((&copied, &item.content), (Ok(new), Content::File(old)) if new.sha256 == old.sha256);
    ensure!(is_same || !is_settled, "{which} changed while it was being fetched");
    match copied {
        Ok(file) => {
            item.content = Content::File(file);
            plan.items.insert(name, item);
        }
        Err(why) => plan.omitted.push(format!("{which} cannot be read: {why}")),
    }
    Ok(())
}

/// Gives the results their names. Returns them with the lines for the owner.
fn conclude(
    context: &FetchContext,
    plan: Plan,
    partial_files: &PartialFiles,
    mut earlier: Vec<File>,
    has_all: bool,
    has_succeeded: bool,
) -> Result<(Results, Vec<String>)> {
    let (unmatched, omitted) = (context.unmatched(), shortened([&context.unfit()[..], &plan.omitted].concat()));
    let supersedes_inputs = has_succeeded && has_all && unmatched.is_empty() && omitted.is_empty();
    let replaced = commit::commit(context, &plan, partial_files, supersedes_inputs)?;
    let file = |(name, item): (&PathBuf, &Item)| match &item.content {
        Content::File(file) => Some(File { path: name.to_string_lossy().into(), ..file.clone() }),
        _ => None,
    };
    let mut files: Vec<File> = plan.items.iter().chain(&plan.present).filter_map(file).collect();

    let mut notes: Vec<String> = shortened(plan.warnings).iter().map(|line| format!("warning: {line}")).collect();
    for (shelter, count) in replaced {
        let shelter = shelter.strip_prefix(&context.into).unwrap_or(&shelter).display();
        notes.push(format!(
            "moved {} of yours to {shelter}/, to make way for results of the same name",
            counted(count, "file")
        ));
    }
    notes.push(format!("staged out {}", summary(&files)));
    if let Some(beside) = &plan.beside {
        let why = if has_all { "may be unfinished" } else { "lack the files of a node" };
        notes
            .push(format!("these results {why}, so they are in {}/ and your files are as they were", beside.display()));
    }

    let names: HashSet<&str> = files.iter().map(|file| file.path.as_str()).collect();
    earlier.retain(|file| !names.contains(file.path.as_str()) && file.check(&context.into).is_ok());
    // What came from a node that is now out of reach still answers a pattern.
    let had = |number| earlier.iter().any(|file| context.patterns.matched(number, file.path.as_ref()).is_some());
    let unmatched = unmatched.into_iter().filter(|&number| has_all || !had(number));
    let unmatched = unmatched.map(|number| context.patterns.names[number].clone()).collect();
    files.append(&mut earlier);
    files.sort_by(|one, other| one.path.cmp(&other.path));
    Ok((Results { files, unmatched, omitted, left_behind: context.left_behind() }, notes))
}
