//! What a node's file system relies on. The commands, and through them most damage, are tested in `tests/`.

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use secmpi_store::history::History;
use secmpi_store::lock::{self, Holder};
use secmpi_store::*;
use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;

struct Volume {
    directory: tempfile::TempDir,
    repository: Repository,
    ticket: Ticket,
}

impl Volume {
    fn new() -> Self {
        Self::locked_by(Holder::default())
    }

    fn locked_by_job() -> Self {
        Self::locked_by(Holder { is_writing_job: true, name: Some("job 1".into()), ..Holder::default() })
    }

    fn locked_by(holder: Holder) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let address = Location::Directory(directory.path().into()).address().unwrap();
        let repository = Repository::create(address.objects().unwrap(), "password").unwrap();
        let snapshot = upkeep::start(&repository, "test").unwrap().id;
        let writer = Writer { lock: lock::add(&repository, &holder).unwrap(), name: "job 1".into() };
        let ticket = Ticket { address, key: repository.key().clone(), snapshot, writer: Some(writer) };
        Self { directory, repository, ticket }
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.directory.path().join(relative)
    }

    fn open(&self, snapshot: Id) -> Store {
        let ticket = Ticket { snapshot, ..self.ticket.clone() };
        Store::open(ticket.reach().unwrap(), &ticket).unwrap()
    }

    fn writer(&self) -> Store {
        self.open(self.ticket.snapshot)
    }

    fn history(&self) -> History {
        History::read(&self.repository, history::Pin { snapshot: self.ticket.snapshot, number: 1 }).unwrap()
    }

    /// Keeps only the newest snapshot.
    fn prune(&self, is_beside_job: bool) {
        let history = self.history();
        let forget = history.older_than_newest(NonZeroUsize::MIN);
        let prune = Prune { repository: &self.repository, history: &history, forget: &forget, is_beside_job };
        assert_eq!(prune.run().unwrap(), [""; 0]);
    }

    fn packs(&self) -> Vec<PathBuf> {
        let entries = |path| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        entries(self.path("data")).flat_map(entries).collect()
    }
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    aws_lc_rs::rand::fill(&mut bytes).unwrap();
    bytes
}

fn entry(name: impl Into<Vec<u8>>, kind: Kind) -> Entry {
    let time = UNIX_EPOCH + Duration::new(1_700_000_000, 123_456_789);
    Entry { name: name.into(), kind, mode: 0o644, modified: time, accessed: time, changed: time, hard_link: None }
}

fn snapshot_of(store: &Store, chunks: Vec<Chunk>) -> anyhow::Result<Id> {
    store.save(store.write_directory(&[entry("file", Kind::File(chunks))])?, Retention::UntilPruned)
}

fn contents(store: &Store, chunks: &[Chunk]) -> Vec<u8> {
    chunks.iter().map(|chunk| store.read(chunk).unwrap()).collect::<Vec<_>>().concat()
}

fn cause<T>(result: anyhow::Result<T>) -> String {
    format!("{:#}", result.err().expect("it should fail"))
}

#[test]
fn entries_come_back_as_they_were_written() {
    let volume = Volume::new();
    let store = volume.writer();
    let linked = Entry { hard_link: Some(HardLink { id: u64::MAX, count: 2 }), ..entry("a", Kind::File(vec![])) };
    let entries = [
        entry("empty", Kind::Directory(store.write_directory(&[]).unwrap())),
        Entry { mode: 0o7531, modified: UNIX_EPOCH - Duration::from_millis(1500), ..entry("fifo", Kind::Fifo) },
        entry("hole", Kind::File(store.zeros(3 * CHUNK_SIZE as u64 + 5).unwrap())),
        entry("links", Kind::Directory(store.write_directory(std::slice::from_ref(&linked)).unwrap())),
        entry(b"\xff\n\\\"", Kind::Symlink(b"/\xfe".into())),
    ];
    let snapshot = store.save(store.write_directory(&entries).unwrap(), Retention::UntilPruned).unwrap();
    let store = volume.open(snapshot);
    assert_eq!(store.list(store.root()).unwrap(), entries);
    assert_eq!(store.save(store.root(), Retention::UntilPruned).unwrap(), snapshot);
    let Kind::Directory(tree @ Tree { has_hard_links: true, .. }) = entries[3].kind else { panic!("no links") };
    assert_eq!((store.list(tree).unwrap(), entries[2].size()), (vec![linked], 3 * CHUNK_SIZE as u64 + 5));
    for names in [&["."][..], &[".."], &[""], &["a/b"], &["a", "b", "a"]] {
        let entries: Vec<_> = names.iter().map(|&name| entry(name, Kind::Fifo)).collect();
        assert!(cause(store.write_directory(&entries)).contains("name"));
    }
}

#[test]
fn writes_from_many_threads_drain_before_any_snapshot_and_are_readable_throughout() {
    let volume = Volume::new();
    let (store, before) = (volume.writer(), volume.packs().len());
    let write = || {
        let data = noise(12 * CHUNK_SIZE + 1);
        let chunks = store.write(&data).unwrap();
        assert!(contents(&store, &chunks) == data);
        (chunks, data)
    };
    let written = std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(write)).map(|thread| thread.join().unwrap()));
    assert_eq!(volume.packs().len(), before + 2);
    let store = volume.open(snapshot_of(&store, vec![]).unwrap());
    assert!(written.iter().all(|(chunks, data)| contents(&store, chunks) == *data));
}

#[test]
fn a_store_that_refuses_for_a_while_loses_nothing() {
    let volume = Volume::new();
    let (store, early, late) = (volume.writer(), noise(1000), noise(17 * CHUNK_SIZE));
    let mut chunks = store.write(&early).unwrap();
    let refuse = |name: &str| {
        fs::rename(volume.path(name), volume.path("aside")).unwrap();
        fs::write(volume.path(name), "").unwrap();
    };
    let accept = |name: &str| {
        fs::remove_file(volume.path(name)).unwrap();
        fs::rename(volume.path("aside"), volume.path(name)).unwrap();
    };
    refuse("data");
    assert!(cause(store.write(&late)).contains("cannot write to the store's data"));
    assert!(store.write(b"more").is_err(), "memory is not bounded");
    assert_eq!(contents(&store, &chunks), early);
    accept("data");
    chunks.extend(store.write(&late).unwrap());
    for name in ["index", "snapshots"] {
        refuse(name);
        assert!(cause(snapshot_of(&store, chunks.clone())).contains(name));
        accept(name);
    }
    let snapshot = snapshot_of(&store, chunks.clone()).unwrap();
    assert!(contents(&volume.open(snapshot), &chunks) == [early, late].concat());
}

#[test]
fn a_chunk_in_the_place_of_another_is_refused_though_its_tag_is_good() {
    let volume = Volume::new();
    let store = volume.writer();
    let chunks = store.write(&noise(2 * CHUNK_SIZE)).unwrap();
    snapshot_of(&store, chunks.clone()).unwrap();
    let pack = volume.packs().into_iter().max_by_key(|pack| pack.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&pack).unwrap();
    bytes[..2 * (CHUNK_SIZE + 32)].rotate_left(CHUNK_SIZE + 32);
    fs::write(&pack, bytes).unwrap();
    let expected = format!("{} has been altered", pack.file_name().unwrap().display());
    assert!(chunks.iter().all(|chunk| cause(store.read(chunk)).contains(&expected)));
}

#[test]
fn a_writer_without_its_lock_writes_no_snapshot_and_a_reader_nothing() {
    let volume = Volume::new();
    let store = volume.writer();
    lock::remove(&volume.repository, volume.ticket.writer.as_ref().unwrap().lock).unwrap();
    assert!(cause(snapshot_of(&store, vec![])).contains("job 1 has lost its lock"));
    // A copy from before the job looks just like this, and is not the owner's store.
    assert!(cause(volume.ticket.reach()).contains("only a copy"));
    let reader = Ticket { writer: None, ..volume.ticket.clone() };
    assert!(cause(Store::open(reader.reach().unwrap(), &reader).unwrap().write(b"x")).contains("only for reading"));
    assert!(cause(Ticket { snapshot: Id::random(), ..reader }.reach()).contains("is not there"));
}

#[test]
fn two_writers_that_did_not_see_each_other_show() {
    let volume = Volume::new();
    let pin = history::Snapshot::read(&volume.repository, volume.ticket.snapshot).unwrap().pin();
    let newest = || History::read(&volume.repository, pin).unwrap().newest(pin).map(|newest| newest.id);
    let (one, other) = (volume.writer(), volume.writer());
    snapshot_of(&one, one.write(b"1").unwrap()).unwrap();
    let second = snapshot_of(&one, one.write(b"2").unwrap()).unwrap();
    assert_eq!(newest().unwrap(), second);
    snapshot_of(&other, vec![]).unwrap();
    assert!(cause(newest()).contains("does not follow from"));
}

#[test]
fn prune_tells_a_file_from_a_directory_with_the_same_bytes() {
    let volume = Volume::new();
    let store = volume.writer();
    let chunk = store.write_chunk(b"{\"nodes\":[]}\n \t\t \r\t  \r\t\n").unwrap();
    assert_eq!(chunk.id, store.root().id);
    let snapshot = snapshot_of(&store, vec![chunk]).unwrap();
    volume.prune(false);
    assert_eq!(volume.open(snapshot).read(&chunk).unwrap().len(), chunk.length as usize);
}

#[test]
fn prune_beside_a_job_leaves_what_it_wrote_during_its_last_snapshot_or_used_again() {
    let volume = Volume::locked_by_job();
    let store = volume.writer();
    let [reused, dropped, early, rewritten] = [(); 4].map(|()| noise(1000));
    for data in [&reused, &dropped, &rewritten] {
        snapshot_of(&store, store.write(data).unwrap()).unwrap();
    }
    let mut chunks = store.write(&early).unwrap();
    snapshot_of(&store, vec![]).unwrap();
    chunks.extend(store.write(&reused).unwrap());

    let prunes_lock =
        lock::add(&volume.repository, &Holder { exclusive: true, token: Id::random(), ..Holder::default() });
    // A prune that is running has read the claims already, and misses this one.
    let claims = || fs::read_dir(volume.path("claims")).unwrap().map(|claim| claim.unwrap().path());
    let seen: Vec<_> = claims().collect();
    chunks.extend(store.write(&rewritten).unwrap());
    claims().filter(|claim| !seen.contains(claim)).for_each(|claim| fs::remove_file(claim).unwrap());
    volume.prune(true);
    lock::remove(&volume.repository, prunes_lock.unwrap()).unwrap();
    // Those of `reused`, of `early`, and of the last directory.
    assert_eq!(volume.packs().len(), 3);

    chunks.extend(store.write(&dropped).unwrap());
    let snapshot = snapshot_of(&store, chunks.clone()).unwrap();
    assert_eq!(store.find_missing_data().unwrap(), None);
    assert!(contents(&volume.open(snapshot), &chunks) == [early, reused, rewritten, dropped].concat());
    assert_eq!(
        volume.history().newest(history::Pin { snapshot: volume.ticket.snapshot, number: 1 }).unwrap().id,
        snapshot
    );
}

#[test]
fn a_lock_that_is_refreshed_stays_its_holders_and_one_that_was_removed_stays_away() {
    let volume = Volume::locked_by_job();
    let store = volume.writer();
    let (old_id, old) = lock::all(&volume.repository).unwrap().remove(0);
    store.refresh_lock().unwrap();
    let [(new_id, new)] = &lock::all(&volume.repository).unwrap()[..] else { panic!("there must be one lock") };
    assert!(*new_id != old_id && new.time > old.time && new.since == Some(old.time));
    let in_line = snapshot_of(&store, vec![]).unwrap();
    assert_eq!(store.snapshot_set_aside(), None);

    // A lock that cannot be read at present is not lost.
    let file = volume.path(&format!("locks/{new_id}"));
    let sealed = fs::read(&file).unwrap();
    fs::write(&file, "").unwrap();
    assert!(cause(snapshot_of(&store, store.write(b"late").unwrap())).contains("has been altered"));
    fs::write(&file, sealed).unwrap();

    lock::release(&volume.repository, old.token).unwrap();
    store.refresh_lock().unwrap();
    assert!(lock::all(&volume.repository).unwrap().is_empty());
    let aside = snapshot_of(&store, store.write(b"late").unwrap()).unwrap();
    assert_eq!(store.snapshot_set_aside(), Some(aside));
    assert_eq!(volume.history().newest_lasting().unwrap().id, in_line);
}

#[tokio::test]
async fn a_node_works_through_its_owner_across_a_broken_stream() {
    let (volume, relay, data) = (Volume::new(), Relay::default(), noise(CHUNK_SIZE + 1));
    let (objects, ticket, written) = (relay.objects(), volume.ticket.clone(), data.clone());
    let node = spawn_blocking(move || {
        let store = Store::open(objects, &ticket).unwrap();
        let chunks = store.write(&written).unwrap();
        let snapshot = snapshot_of(&store, chunks.clone()).unwrap();
        assert!(contents(&store, &chunks) == written);
        (store, snapshot, chunks)
    });
    let (near, mut far) = tokio::io::duplex(4096);
    let (carried, _) = tokio::join!(relay.carry(near), async move { far.read_u8().await });
    assert!(carried.is_err());

    let ((near, far), carrier) = (tokio::io::duplex(1 << 16), relay.clone());
    tokio::spawn(async move { carrier.carry(near).await });
    tokio::spawn(serve(far, volume.repository.clone(), Some("job 1".into())));
    let (store, snapshot, chunks) = node.await.unwrap();
    assert!(contents(&volume.open(snapshot), &chunks) == data);
    relay.close();
    assert!(cause(store.read(&chunks[0])).contains("is gone"));
}

#[tokio::test]
async fn the_owner_lets_a_reader_change_nothing_and_a_writer_remove_no_other_lock() {
    let volume = Volume::locked_by_job();
    for (writer, refusal) in [(None, "may only read"), (Some("job 2".to_owned()), "its job's own lock")] {
        let (relay, (near, far), key) = (Relay::default(), tokio::io::duplex(4096), volume.ticket.key.clone());
        let (objects, lock) = (relay.objects(), volume.ticket.writer.as_ref().unwrap().lock);
        let may_write = writer.is_some();
        tokio::spawn(async move { relay.carry(near).await });
        tokio::spawn(serve(far, volume.repository.clone(), writer));
        let node = spawn_blocking(move || {
            let repository = Repository::open(objects, &key).unwrap();
            assert_eq!(lock::add(&repository, &Holder::default()).is_ok(), may_write);
            assert!(cause(lock::remove(&repository, lock)).contains(refusal));
        });
        node.await.unwrap();
    }
}
