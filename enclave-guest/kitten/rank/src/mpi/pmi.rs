//! PMI-1, through which MPICH learns its rank and trades addresses. It takes the place of MPICH's own client, which
//! needs a socket. Entries travel in the attested channel, at each barrier.

use crate::Job;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

const SUCCESS: c_int = 0;
const FAILURE: c_int = -1;
const MAX_NAME: c_int = 64;
const MAX_VALUE: c_int = 4096;

type Entries = BTreeMap<Vec<u8>, Vec<u8>>;

struct Store {
    /// What this rank has put since the last barrier.
    fresh: Entries,
    all: Entries,
}

fn store() -> MutexGuard<'static, Store> {
    static STORE: Mutex<Store> = Mutex::new(Store { fresh: Entries::new(), all: Entries::new() });
    STORE.lock().unwrap_or_else(PoisonError::into_inner)
}

static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

fn size() -> c_int {
    Job::get().size() as c_int
}

/// The others would wait for this rank for ever.
extern "C" fn refuse_to_desert(status: c_int, _: *mut c_void) {
    if status == 0 && !IS_FINALIZED.load(Relaxed) {
        eprintln!("secmpi: rank {} exits without MPI_Finalize", Job::get().rank());
        // SAFETY: both calls are always sound.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1)
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Init(was_spawned: &mut c_int) -> c_int {
    *was_spawned = 0;
    // SAFETY: the handler takes no argument.
    unsafe { on_exit(refuse_to_desert, std::ptr::null_mut()) };
    if super::start() { SUCCESS } else { FAILURE }
}

/// A rank's streams end with it, so none may leave while another still needs what it has sent.
#[unsafe(no_mangle)]
extern "C" fn PMI_Finalize() -> c_int {
    IS_FINALIZED.store(true, Relaxed);
    PMI_Barrier()
}

/// # Safety
/// `out` has room for `capacity` bytes.
unsafe fn copy_out(text: &[u8], out: *mut u8, capacity: c_int) -> c_int {
    if text.len() >= capacity.max(0) as usize {
        return FAILURE;
    }
    // SAFETY: the text and its NUL fit.
    unsafe { out.copy_from_nonoverlapping([text, b"\0"].concat().as_ptr(), text.len() + 1) };
    SUCCESS
}

/// Functions that give one number.
macro_rules! numbers {
    ($($name:ident => $value:expr,)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(out: &mut c_int) -> c_int {
            *out = $value;
            SUCCESS
        }
    )*};
}

numbers! {
    PMI_Initialized => 1,
    PMI_Get_rank => Job::get().rank() as c_int,
    PMI_Get_size => size(),
    PMI_Get_universe_size => size(),
    PMI_Get_appnum => 0,
    PMI_KVS_Get_name_length_max => MAX_NAME,
    PMI_KVS_Get_key_length_max => MAX_NAME,
    PMI_KVS_Get_value_length_max => MAX_VALUE,
}

/// Functions that have nothing to do, or that a job of fixed VMs cannot offer.
macro_rules! results {
    ($($name:ident => $result:expr,)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            $result
        }
    )*};
}

results! {
    PMI_KVS_Commit => SUCCESS,
    PMI_Spawn_multiple => FAILURE,
    PMI_Publish_name => FAILURE,
    PMI_Unpublish_name => FAILURE,
    PMI_Lookup_name => FAILURE,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI_KVS_Get_my_name(out: *mut u8, capacity: c_int) -> c_int {
    // SAFETY: by PMI's contract.
    unsafe { copy_out(Job::get().grant.roster.job.to_string().as_bytes(), out, capacity) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI_KVS_Put(_space: *const c_char, key: *const c_char, value: *const c_char) -> c_int {
    // SAFETY: by PMI's contract both are strings.
    let [key, value] = [key, value].map(|text| unsafe { CStr::from_ptr(text) }.to_bytes().to_vec());
    let mut store = store();
    store.all.insert(key.clone(), value.clone());
    store.fresh.insert(key, value);
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI_KVS_Get(_space: *const c_char, key: *const c_char, out: *mut u8, capacity: c_int) -> c_int {
    // SAFETY: by PMI's contract the key is a string.
    let value = match unsafe { CStr::from_ptr(key) }.to_bytes() {
        // Each rank is alone on its node: VMs share no memory.
        b"PMI_process_mapping" => Some(format!("(vector,(0,{},1))", size()).into_bytes()),
        key => store().all.get(key).cloned(),
    };
    // SAFETY: by PMI's contract.
    value.map_or(FAILURE, |value| unsafe { copy_out(&value, out, capacity) })
}

#[unsafe(no_mangle)]
extern "C" fn PMI_Barrier() -> c_int {
    let fresh = std::mem::take(&mut store().fresh);
    let Ok(all) = Job::get().exchange(&fresh) else { return FAILURE };
    store().all.extend(all.into_iter().flatten());
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn PMI_Abort(status: c_int, message: *const c_char) -> ! {
    if !message.is_null() {
        // SAFETY: by PMI's contract it is a string.
        eprintln!("{}", unsafe { CStr::from_ptr(message) }.to_string_lossy());
    }
    // SAFETY: it only ends the process. The job must end even if the status is a multiple of 256.
    unsafe { libc::_exit((status as u8).max(1).into()) }
}
