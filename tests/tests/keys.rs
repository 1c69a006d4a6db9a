//! The keys of a running job are in locked memory, and nowhere that a core dump, `ps` or a log would show.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use secmpi_tests::{Run, Sandbox};

/// Half of a 256-bit key, and all of an AEGIS key.
type Piece = [u8; 16];

/// The writable mappings that are locked and left out of dumps, and those that a dump holds.
fn memory(process: &Path) -> [Vec<Vec<u8>>; 2] {
    let (memory, maps) = (File::open(process.join("mem")).unwrap(), fs::read_to_string(process.join("smaps")).unwrap());
    let (mut range, mut found) = (0..0, [Vec::new(), Vec::new()]);
    for line in maps.lines() {
        let mut bounds = line.split(['-', ' ']).map(|text| u64::from_str_radix(text, 16));
        if let (Some(Ok(start)), Some(Ok(end))) = (bounds.next(), bounds.next()) {
            range = start..end;
        } else if line.starts_with("VmFlags") && line.contains(" wr") && (line.contains(" lo") || !line.contains(" dd"))
        {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            if memory.read_exact_at(&mut bytes, range.start).is_ok() {
                found[usize::from(!line.contains(" dd"))].push(bytes);
            }
        }
    }
    found
}

/// The first 16 bytes of each slot of key memory: a node's seed, a record key, or the secret of the next epoch.
fn secrets(locked: &[Vec<u8>]) -> HashSet<Piece> {
    let starts = locked.iter().flat_map(|mapping| mapping.chunks(64)).map(|slot| *slot.first_chunk().unwrap());
    starts.filter(|piece: &Piece| piece.iter().collect::<HashSet<_>>().len() > 8).collect()
}

fn holds(bytes: &[u8], secrets: &HashSet<Piece>) -> bool {
    let firsts: HashSet<u8> = secrets.iter().map(|secret| secret[0]).collect();
    let firsts: [bool; 256] = std::array::from_fn(|byte| firsts.contains(&(byte as u8)));
    let pages = (0..bytes.len()).step_by(4096).map(|at| &bytes[at..bytes.len().min(at + 4096 + 15)]);
    let mut used = pages.filter(|page| *page != &[0; 4096 + 15][..page.len()]);
    used.any(|page| page.windows(16).any(|piece| firsts[usize::from(piece[0])] && secrets.contains(piece)))
}

#[test]
fn no_key_is_in_a_core_dump_the_environment_the_arguments_or_the_output() {
    let sandbox = Sandbox::new().with_program("stream.c");
    let mut job = sandbox.secmpi("run --local 2 -x UCX_LOG_LEVEL=info ./stream 1000 stop").start();
    job.await_line("rank 1 streams");
    let home = sandbox.home().display().to_string();
    let is_ours = |process: &PathBuf| {
        fs::read_to_string(process.join("comm")).is_ok_and(|name| name == "stream\n")
            && fs::read(process.join("environ")).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&home))
    };
    let ranks: Vec<PathBuf> =
        fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).filter(is_ours).collect();
    assert_eq!(ranks.len(), 2);

    let mut all = HashSet::new();
    for rank in &ranks {
        let [locked, dumped] = memory(rank);
        let secrets = secrets(&locked);
        assert!(
            secrets.len() >= 5 && holds(&locked.concat(), &secrets),
            "the search must find the keys where they are"
        );
        assert!(!dumped.iter().any(|mapping| holds(mapping, &secrets)), "a core dump would hold a key");
        all.extend(secrets);
    }
    let mut texts: Vec<Vec<u8>> =
        ranks.iter().flat_map(|rank| ["environ", "cmdline"].map(|file| fs::read(rank.join(file)).unwrap())).collect();
    sandbox.write("stop", "");
    let outcome = job.finish();
    texts.push(outcome.succeeds().to_string().into_bytes());
    let text = String::from_utf8_lossy(&texts.concat()).to_lowercase();
    let hex = |secret: &Piece| secret.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    assert!(!holds(&texts.concat(), &all) && !all.iter().any(|secret| text.contains(&hex(secret))));
}
