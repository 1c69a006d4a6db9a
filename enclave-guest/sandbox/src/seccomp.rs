//! The filter on making sockets. Sockets that are passed in work as usual.
//!
//! It is written out here since `seccompiler` knows one ABI a filter: it kills 32-bit programs, and lets x32 through.

use std::io;

use anyhow::{Context, Result};
use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

use crate::spec::Isolation;

/// An ABI's `AUDIT_ARCH`, and its numbers for the calls that make sockets.
struct Abi {
    architecture: u32,
    socket: u32,
    socketpair: u32,
    socketcall: Option<u32>,
}

#[cfg(target_arch = "x86_64")]
const ABIS: [Abi; 2] = [
    Abi { architecture: 0xc000_003e, socket: 41, socketpair: 53, socketcall: None },
    Abi { architecture: 0x4000_0003, socket: 359, socketpair: 360, socketcall: Some(102) },
];
#[cfg(target_arch = "aarch64")]
const ABIS: [Abi; 2] = [
    Abi { architecture: 0xc000_00b7, socket: 198, socketpair: 199, socketcall: None },
    Abi { architecture: 0x4000_0028, socket: 281, socketpair: 288, socketcall: None },
];

/// The same in every ABI.
const IO_URING_SETUP: u32 = 425;
/// All that sets x32's numbers for these calls apart from x86-64's.
const X32_BIT: u32 = 0x4000_0000;
const SOCKETCALL_SOCKET: u32 = 1;
/// An Internet protocol that moves its connection onto RDMA.
const IPPROTO_SMC: u32 = 256;

/// Places in `seccomp_data`. An argument's low half comes first.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;
const THIRD_ARGUMENT: u32 = 32;

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const REFUSE: u32 = libc::SECCOMP_RET_ERRNO | libc::EACCES as u32;
/// Libraries take this for an old kernel, and do without.
const ABSENT: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

type Code = Vec<sock_filter>;

fn statement(operation: u32, k: u32) -> Code {
    vec![sock_filter { code: operation as u16, jt: 0, jf: 0, k }]
}

fn load(place: u32) -> Code {
    statement(BPF_LD | BPF_W | BPF_ABS, place)
}

fn answer(verdict: u32) -> Code {
    statement(BPF_RET, verdict)
}

/// Runs `then`, which must answer, if `value` was loaded.
fn when(value: u32, then: Code) -> Code {
    let jf = then.len().try_into().expect("the filter is short");
    [vec![sock_filter { code: (BPF_JMP | BPF_JEQ) as u16, jt: 0, jf, k: value }], then].concat()
}

/// Only families that are known to stay within the node, or within the network namespace, are allowed.
fn judge_family(isolation: Isolation) -> Code {
    let mut code = load(FIRST_ARGUMENT);
    let mut allowed = vec![libc::AF_UNIX, libc::AF_NETLINK];
    if isolation == Isolation::Full {
        allowed.push(libc::AF_PACKET);
        for family in [libc::AF_INET, libc::AF_INET6] {
            let judge_protocol = [load(THIRD_ARGUMENT), when(IPPROTO_SMC, answer(REFUSE)), answer(ALLOW)];
            code.extend(when(family as u32, judge_protocol.concat()));
        }
    }
    code.extend(allowed.into_iter().flat_map(|family| when(family as u32, answer(ALLOW))));
    [code, answer(REFUSE)].concat()
}

fn filter(isolation: Isolation) -> Code {
    let judge_call = |abi: &Abi| {
        // Its family is behind a pointer, where a filter cannot look.
        let socketcall = [load(FIRST_ARGUMENT), when(SOCKETCALL_SOCKET, answer(REFUSE)), answer(ALLOW)].concat();
        let steps = [
            load(NUMBER),
            statement(BPF_ALU | BPF_AND, !X32_BIT),
            when(abi.socket, judge_family(isolation)),
            when(abi.socketpair, judge_family(isolation)),
            // A ring makes sockets without a system call.
            when(IO_URING_SETUP, answer(ABSENT)),
            abi.socketcall.map(|number| when(number, socketcall)).unwrap_or_default(),
            answer(ALLOW),
        ];
        when(abi.architecture, steps.concat())
    };
    [load(ARCHITECTURE), ABIS.iter().flat_map(judge_call).collect(), answer(ABSENT)].concat()
}

/// Filters this process and all that it starts. It takes `CAP_SYS_ADMIN`, or `no_new_privs`.
pub(crate) fn install(isolation: Isolation) -> Result<()> {
    let mut code = filter(isolation);
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    // Before Linux 5.16 a filter would otherwise turn off speculative stores, and slow the job's arithmetic.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the program is valid during the call, which copies it.
    let failed = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) } != 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        .context("cannot filter the job's sockets: the node needs Linux 4.17 or later, with seccomp")
}
