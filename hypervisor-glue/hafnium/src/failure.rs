//! Reads from a board's console that it has failed, and why.
//!
//! A secondary that breaks one of Hafnium's rules is not stopped. Hafnium logs the fault and hands it back to the VM's
//! kernel, which then hangs or faults for ever. So that log is the only sign.

use secmpi_boot::board::UART;
use secmpi_stream::device::FIRST_SECONDARY;

/// The agent prints this when its VM has booted.
const AGENT_IS_READY: &str = "secmpi-agent: ready";
/// What a line begins with when a part of the node gives up. The rest of the line says why.
const LAST_WORDS: [&str; 5] =
    ["secmpi-loader: refused", "Panic: ", "Kernel panic", "secmpi-relay: failed", "secmpi-agent: failed"];
const UART_SIZE: u64 = 0x1000;
/// How Hafnium shows the encoding of a performance monitor's register.
const PERFORMANCE_MONITOR: &str = "op0=3, op1=3, crn=9,";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(
        "Kitten used the UART (at instruction {instruction:#x}), which Hafnium gives only to the primary VM; build \
         Kitten so that early_printk and the serial_write macros print nothing, as docs/guides/arm.md says"
    )]
    UsedUart { instruction: u64 },
    #[error(
        "Kitten used the address {address:#x} (at instruction {instruction:#x}), which is outside its VM's memory; \
         build Kitten so that it touches no address of the board, as docs/guides/arm.md says"
    )]
    UsedForeignAddress { address: u64, instruction: u64 },
    #[error(
        "Kitten used the performance monitors, which Hafnium gives only to the primary VM; build Kitten so that it \
         keeps time by the virtual counter, as docs/guides/arm.md says"
    )]
    UsedPerformanceMonitors,
    #[error(
        "Kitten used a system register that Hafnium denies it ({0}); check your build of Kitten against the \
         requirements in docs/guides/arm.md"
    )]
    UsedDeniedRegister(String),
    /// A part of the node, or QEMU, has said why in its own words.
    #[error("{0}")]
    Reported(String),
}

/// The first failure on a console. Later ones are only its effects.
pub(crate) fn first_on(console: &str) -> Option<Failure> {
    // The board may be in the middle of a line.
    let (whole_lines, _) = console.rsplit_once('\n')?;
    let mut booted_vms = Vec::new();
    let mut previous_line = "";
    for line in whole_lines.lines() {
        if line.contains(AGENT_IS_READY) {
            booted_vms.extend(hex_after(line, "VM "));
        }
        let failure =
            last_words(line).or_else(|| memory_fault(line)).or_else(|| register_trap(previous_line, line, &booted_vms));
        if failure.is_some() {
            return failure;
        }
        previous_line = line;
    }
    None
}

/// Leaves out the prefixes that Hafnium and Kitten put before a line.
fn last_words(line: &str) -> Option<Failure> {
    let start = LAST_WORDS.iter().find_map(|sign| line.find(sign))?;
    Some(Failure::Reported(line[start..].trim().replace(char::is_control, " ")))
}

/// The primary's faults are no failure: its operator may try to read a secondary's memory.
fn memory_fault(line: &str) -> Option<Failure> {
    let (_, details) = line.split_once("Stage-2 page fault:")?;
    if !is_secondary(hex_after(details, "vmid=0x")?) {
        return None;
    }
    let instruction = hex_after(details, "pc=0x")?;
    let address = hex_after(details, "ipaddr=0x")?;
    if (UART..UART + UART_SIZE).contains(&address) {
        Some(Failure::UsedUart { instruction })
    } else {
        Some(Failure::UsedForeignAddress { address, instruction })
    }
}

/// Hafnium names the register in one line and the VM in the next. Once a VM has booted, such a trap can be a rank's,
/// and then ends only that rank.
fn register_trap(previous_line: &str, line: &str, booted_vms: &[u64]) -> Option<Failure> {
    let vm = hex_after(line, "exception into VM 0x")?;
    let (_, access) = previous_line.split_once("Trapped access to system register ")?;
    if !is_secondary(vm) || booted_vms.contains(&vm) {
        return None;
    }
    if access.contains(PERFORMANCE_MONITOR) {
        return Some(Failure::UsedPerformanceMonitors);
    }
    let access = access.trim().trim_end_matches('.');
    Some(Failure::UsedDeniedRegister(access.replace(char::is_control, " ")))
}

fn is_secondary(vm: u64) -> bool {
    vm >= FIRST_SECONDARY.into()
}

/// The hexadecimal number that follows `label`.
fn hex_after(text: &str, label: &str) -> Option<u64> {
    let (_, rest) = text.split_once(label)?;
    let digits = rest.split(|letter: char| !letter.is_ascii_hexdigit()).next()?;
    u64::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A fault as Hafnium v2.7 logs it.
    fn fault(vm: u8, address: u64) -> String {
        format!(
            "WARNING: Stage-2 page fault: pc=0xffffffc0000aaa6c, vmid={vm:#x}, vcpu=0, vaddr=0xffffffbffbc00000, \
             ipaddr={address:#x}, mode=0x2 0x7c\r\nNOTICE: Injecting Data Abort exception into VM {vm:#x}.\r\n"
        )
    }

    fn trap(vm: u8, register: &str) -> String {
        format!(
            "NOTICE: Trapped access to system register write: {register}, rt=0.\r\n\
             NOTICE: Injecting Unknown Reason exception into VM {vm:#x}.\r\n"
        )
    }

    #[test]
    fn a_secondarys_first_fault_is_named_and_the_primarys_is_no_failure() {
        let instruction = 0xffff_ffc0_000a_aa6c;
        assert_eq!(first_on(&(fault(2, UART) + &fault(2, 0x200))), Some(Failure::UsedUart { instruction }));
        assert_eq!(first_on(&fault(8, 0x200)), Some(Failure::UsedForeignAddress { address: 0x200, instruction }));
        assert_eq!(first_on(&fault(1, 0x5400_0000)), None);
    }

    #[test]
    fn a_trap_is_a_failure_only_while_its_vm_boots() {
        let monitor = "op0=3, op1=3, crn=9, crm=12, op2=0";
        let ready = "VM 2: [0]:<8>(init_task) secmpi-agent: ready\r\n".to_owned();
        assert_eq!(first_on(&(ready.clone() + &trap(3, monitor))), Some(Failure::UsedPerformanceMonitors));
        assert_eq!(first_on(&(ready + &trap(2, monitor))), None);
        assert_eq!(first_on(&trap(1, monitor)), None);
        let debug = "op0=2, op1=0, crn=0, crm=2, op2=2";
        assert_eq!(first_on(&trap(2, debug)), Some(Failure::UsedDeniedRegister(format!("write: {debug}, rt=0"))));
    }

    #[test]
    fn last_words_count_once_their_line_is_whole() {
        let line = "booting\nVM 2: [0]:<8>(init_task) secmpi-agent: failed: a reason";
        assert_eq!(first_on(line), None);
        assert_eq!(first_on(&format!("{line}\r\n")), Some(Failure::Reported("secmpi-agent: failed: a reason".into())));
    }
}
