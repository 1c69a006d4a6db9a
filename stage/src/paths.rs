//! The paths that the owner gives, and the rules for names.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

const NAME_MAX: usize = 255;

#[derive(Clone)]
pub struct Paths {
    /// Each path here, and its name on the nodes.
    pub inputs: Vec<(PathBuf, PathBuf)>,
    pub outputs: Vec<PathBuf>,
}

impl Paths {
    pub fn check(stage_in: &[PathBuf], stage_out: &[PathBuf]) -> Result<Self> {
        let mut inputs: Vec<(PathBuf, PathBuf)> = Vec::new();
        for path in stage_in {
            let cannot = format!("cannot stage in {}", path.display());
            let real = path.canonicalize().context(cannot.clone())?;
            ensure!(real.is_file() || real.is_dir(), "{cannot}: it is not a file or a directory");
            let name = name_on_nodes(path).with_context(|| format!("{cannot}: give the directory's name"))?;
            match inputs.iter().find(|(_, known)| *known == name) {
                Some((other, _)) if *other == real => {}
                Some((other, _)) => {
                    bail!("{} and {} would both be {} on the nodes", other.display(), path.display(), name.display())
                }
                None => inputs.push((real, name)),
            }
        }
        let output = |path: &PathBuf| {
            confined(path).with_context(|| {
                format!("cannot stage out {}: give a path inside the working directory, without ..", path.display())
            })
        };
        Ok(Self { inputs, outputs: stage_out.iter().map(output).collect::<Result<_>>()? })
    }
}

/// A relative path keeps its place, so that the same command line works. An absolute one, or one with `..`, goes to
/// the top.
fn name_on_nodes(path: &Path) -> Option<PathBuf> {
    confined(path).or_else(|| path.file_name().map(PathBuf::from))
}

/// An argument that is the very path of a staged file from outside the working directory becomes its path on the nodes.
pub fn staged_arguments(arguments: Vec<OsString>, stage_in: &[PathBuf]) -> Vec<OsString> {
    let moved = |argument: &OsString| {
        let path = stage_in.iter().find(|path| path.as_os_str() == argument && confined(path).is_none())?;
        Some(Path::new(".").join(name_on_nodes(path)?).into())
    };
    arguments.into_iter().map(|argument| moved(&argument).unwrap_or(argument)).collect()
}

/// `path` without `.` components, if it stays below the directory that it starts from.
pub(crate) fn confined(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// The name that the other end sent, which must be below the working directory.
pub(crate) fn admit(path: &OsStr) -> Result<PathBuf> {
    let name = confined(path.as_ref()).filter(|name| name.file_name().is_some());
    name.with_context(|| format!("refused {path:?}: it leads outside the staged paths"))
}

pub(crate) fn parent(name: &Path) -> &Path {
    name.parent().unwrap_or(name)
}

/// Where a link at `name` leads, if that is in the tree `root`. Only a leading `..` is allowed: a later one could
/// follow a link.
pub(crate) fn link_end(root: &Path, name: &Path, target: &Path) -> Option<PathBuf> {
    let parts = || target.components().filter(|part| *part != Component::CurDir);
    let ups = parts().take_while(|part| *part == Component::ParentDir).count();
    let start = name.ancestors().nth(ups + 1).filter(|start| start.starts_with(root))?;
    Some(start.iter().chain(&confined(&parts().skip(ups).collect::<PathBuf>())?).collect())
}

/// The target that leads from a link at `name` to `end`.
pub(crate) fn link_to(name: &Path, end: &Path) -> PathBuf {
    let shared = parent(name).iter().zip(end).take_while(|(one, other)| one == other).count();
    let ups = parent(name).iter().skip(shared).map(|_| OsStr::new(".."));
    let target: PathBuf = ups.chain(end.iter().skip(shared)).collect();
    if target.as_os_str().is_empty() { ".".into() } else { target }
}

/// `PATH.SUFFIX`, `PATH.SUFFIX.2` and so on, each with its last part cut to fit a file system.
pub fn suffixed(path: &Path, suffix: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let (path, suffix) = (path.to_owned(), suffix.replace('/', "_"));
    (1u64..).map(move |number| {
        let suffix = &suffix[..suffix.floor_char_boundary(NAME_MAX / 2)];
        let suffix = if number == 1 { format!(".{suffix}") } else { format!(".{suffix}.{number}") };
        let name = path.file_name().unwrap_or_default();
        let room = name.len().min(NAME_MAX - suffix.len());
        let kept = name.to_str().map_or(room, |text| text.floor_char_boundary(room));
        path.with_file_name(OsStr::from_bytes(&[&name.as_bytes()[..kept], suffix.as_bytes()].concat()))
    })
}
