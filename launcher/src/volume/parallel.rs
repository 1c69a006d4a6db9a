//! Copying many files at once, or many parts of a large one.

use anyhow::Result;
use rayon::prelude::*;

/// More than the work needs of most processors, since the threads also wait for the store.
const THREADS: usize = 8;
const LARGE: u64 = 16 << 20;

/// Calls `copy` with each file, and how many of its parts one thread should take at least. The results are in order.
pub(super) fn each_file<F: Sync, T: Send>(
    files: &[F],
    size: impl Fn(&F) -> u64 + Sync,
    copy: impl Fn(&F, usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    rayon::ThreadPoolBuilder::new().num_threads(THREADS).build()?.install(|| {
        let small = files.par_iter().map(|file| (size(file) < LARGE).then(|| copy(file, usize::MAX)).transpose());
        let done = small.collect::<Result<Vec<_>>>()?;
        files.iter().zip(done).map(|(file, done)| done.map_or_else(|| copy(file, 1), Ok)).collect()
    })
}
