//! The device trees: Hafnium's manifest, the board's, and each secondary's.

use crate::layout::{Channel, NodeLayout, PRIMARY_MIB, Partition, Primary};
use secmpi_boot::board::{MIB, RAM, UART};
use secmpi_boot::handover;
use std::ops::Range;
use vm_fdt::{Error, FdtReserveEntry, FdtWriter};

pub(crate) const PRIMARY_KERNEL_FILE: &str = "primary";
pub(crate) const RELAY_FILE: &str = "relay";
pub(crate) const SECONDARY_KERNEL_FILE: &str = "secondary";
pub(crate) const STACK_SIZE: u64 = 2 * MIB;

/// Kitten's names for our console, which is Hafnium's log, and for its own.
const HAFNIUM_CONSOLE: &str = "secmpi_log";
const UART_CONSOLE: &str = "serial";

const INTERRUPT_CONTROLLER: u32 = 1;
/// The primary's tick is the longest that one secondary can hold the core. A secondary's bounds its sleeps.
const TICKS_PER_SECOND: u32 = 100;
/// Each is a detour for the rank. `OWN_CORE_TICKS` in the drivers is the same.
const OWN_CORE_TICKS: u32 = 20;

/// How a secondary divides its bytes. The pool is the part of the agent's heap that is for jobs.
pub(crate) struct Memory {
    pub kernel: u64,
    pub heap: u64,
    pub pool: u64,
}

type FdtResult = Result<(), Error>;

pub(crate) fn manifest(node: &NodeLayout, primary_address: u64, primary_in_initrd: bool) -> Vec<u8> {
    tree(&[], |root| {
        child(root, "hypervisor", |hypervisor| {
            hypervisor.property_string("compatible", "hafnium,hafnium")?;
            child(hypervisor, "vm1", |vm| {
                vm.property_string("debug_name", "primary")?;
                if primary_in_initrd {
                    vm.property_string("kernel_filename", PRIMARY_KERNEL_FILE)?;
                }
                vm.property_string("ramdisk_filename", RELAY_FILE)?;
                vm.property_u64("boot_address", primary_address)
            })?;
            (2..).zip(node.partitions()).try_for_each(|(id, partition)| {
                child(hypervisor, &format!("vm{id}"), |vm| {
                    vm.property_string("debug_name", &partition.name)?;
                    vm.property_string("kernel_filename", SECONDARY_KERNEL_FILE)?;
                    vm.property_u32("vcpu_count", partition.cores.into())?;
                    vm.property_u64("mem_size", partition.size)
                })
            })
        })
    })
}

/// For Hafnium and then the primary. The host's own tree is never used: its word on the size of memory would move
/// the secondaries away from their keys.
pub(crate) fn board(node: &NodeLayout, initrd: Range<u64>) -> Vec<u8> {
    let describe = |vm: &Partition| format!("{}:{}:{}", vm.name, vm.cores, vm.own_core);
    let vms = Vec::from_iter(node.partitions().iter().map(describe)).join(",");
    let arguments = match node.primary {
        Primary::Kitten => kitten_arguments(HAFNIUM_CONSOLE, TICKS_PER_SECOND, 16 * MIB, 16 * MIB, &vms),
        // The socket's buffer must hold all that the streams have in flight.
        Primary::Linux => format!(
            "console=ttyAMA0 quiet nokaslr cryptomgr.notests mem={PRIMARY_MIB}M sysctl.net.core.rmem_default={} -- {vms}",
            4 * MIB
        ),
    };
    tree(&[], |root| {
        common(root, node.physical_cores(), RAM..RAM + node.memory, &arguments, initrd)?;
        interrupts_and_timer(root)?;
        if node.primary == Primary::Linux {
            child(root, &format!("serial@{UART:x}"), |uart| {
                uart.property_string("compatible", "arm,sbsa-uart")?;
                uart.property_array_u64("reg", &[UART, 0x1000])?;
                uart.property_array_u32("interrupts", &[0, 1, 4])?;
                uart.property_u32("current-speed", 115_200)
            })?;
        }
        child(root, "virtio@a000000", |card| {
            card.property_string("compatible", "virtio,mmio")?;
            card.property_array_u64("reg", &[0x0a00_0000, 0x200])?;
            card.property_array_u32("interrupts", &[0, 16, 4])
        })
    })
}

/// For Kitten without Hafnium. It has the VMs' tick, and prints to the UART.
pub(crate) fn bare(memory: Range<u64>, program: Range<u64>, heap: u64, program_arguments: &str) -> Vec<u8> {
    let quoted = format!("\"{program_arguments}\"");
    let arguments = kitten_arguments(UART_CONSOLE, TICKS_PER_SECOND, Partition::KERNEL_ROOM, heap, &quoted);
    tree(&[], |root| {
        common(root, 1, memory, &arguments, program)?;
        interrupts_and_timer(root)
    })
}

/// The board's own, which a secondary does not have.
fn interrupts_and_timer(root: &mut FdtWriter) -> FdtResult {
    child(root, "intc@8000000", |gic| {
        interrupt_controller(gic, "arm,gic-v3", 3)?;
        gic.property_array_u64("reg", &[0x0800_0000, 0x1_0000, 0x080a_0000, 0xf6_0000])
    })?;
    child(root, "timer", |timer| {
        timer.property_string("compatible", "arm,armv8-timer")?;
        timer.property_array_u32("interrupts", [13, 14, 11, 10].map(|line| [1, line, 4]).as_flattened())
    })
}

pub(crate) fn secondary(
    node: &NodeLayout,
    vm: &Partition,
    agent_size: u64,
    Memory { kernel, heap, pool }: Memory,
) -> Vec<u8> {
    let owners = node.partitions().iter().enumerate().filter(|(_, other)| other.own_core > 0 && *other != vm);
    let neighbours = Vec::from_iter(owners.map(|(index, _)| index.to_string())).join(",");
    let arguments = match vm.own_core {
        0 => kitten_arguments(HAFNIUM_CONSOLE, TICKS_PER_SECOND, kernel, heap, &pool.to_string()),
        _ => kitten_arguments(HAFNIUM_CONSOLE, OWN_CORE_TICKS, kernel, heap, &format!("{pool}:{neighbours}")),
    };
    let reserved = FdtReserveEntry::new(vm.handover(), handover::SIZE as u64).expect("the page lies in the VM");
    tree(&[reserved], |root| {
        common(root, vm.cores, vm.base..vm.base + vm.size, &arguments, vm.agent()..vm.agent() + agent_size)?;
        child(root, "intc", |controller| interrupt_controller(controller, "hafnium,vintc", 1))?;
        child(root, "timer", |timer| {
            timer.property_string("compatible", "arm,hafnium-timer")?;
            timer.property_u32("interrupts", 3)
        })?;
        if node.channel == Channel::Ring || vm.own_core > 0 {
            child(root, "rings", |rings| rings.property_string("compatible", "secmpi,rings"))?;
        }
        child(root, "handover", |page| {
            page.property_string("compatible", "secmpi,handover")?;
            page.property_u64("address", vm.handover())
        })
    })
}

fn kitten_arguments(console: &str, ticks: u32, kernel_memory: u64, heap: u64, argument: &str) -> String {
    let program = format!("init_heap_size={heap} init_stack_size={STACK_SIZE} init_argv={argument}");
    format!("console={console} sched_hz={ticks} kmem_size={kernel_memory} {program}")
}

fn common(root: &mut FdtWriter, cores: u16, memory: Range<u64>, arguments: &str, initrd: Range<u64>) -> FdtResult {
    root.property_string("compatible", "linux,dummy-virt")?;
    root.property_u32("#address-cells", 2)?;
    root.property_u32("#size-cells", 2)?;
    root.property_u32("interrupt-parent", INTERRUPT_CONTROLLER)?;
    child(root, "chosen", |chosen| {
        chosen.property_string("bootargs", arguments)?;
        chosen.property_u64("linux,initrd-start", initrd.start)?;
        chosen.property_u64("linux,initrd-end", initrd.end)
    })?;
    child(root, &format!("memory@{:x}", memory.start), |node| {
        node.property_string("device_type", "memory")?;
        node.property_array_u64("reg", &[memory.start, memory.end - memory.start])
    })?;
    child(root, "psci", |psci| {
        psci.property_string("compatible", "arm,psci-0.2")?;
        psci.property_string("method", "hvc")
    })?;
    child(root, "cpus", |cpus| {
        cpus.property_u32("#address-cells", 1)?;
        cpus.property_u32("#size-cells", 0)?;
        (0..cores).try_for_each(|index| {
            child(cpus, &format!("cpu@{index}"), |cpu| {
                cpu.property_string("device_type", "cpu")?;
                cpu.property_string("compatible", "arm,armv8")?;
                cpu.property_string("enable-method", "psci")?;
                cpu.property_u32("reg", index.into())
            })
        })
    })
}

fn interrupt_controller(node: &mut FdtWriter, compatible: &str, cells: u32) -> FdtResult {
    node.property_string("compatible", compatible)?;
    node.property_null("interrupt-controller")?;
    node.property_u32("#address-cells", 0)?;
    node.property_u32("#interrupt-cells", cells)?;
    node.property_phandle(INTERRUPT_CONTROLLER)
}

fn tree(reserved: &[FdtReserveEntry], fill: impl FnOnce(&mut FdtWriter) -> FdtResult) -> Vec<u8> {
    let written = FdtWriter::new_with_mem_reserv(reserved).and_then(|mut writer| {
        child(&mut writer, "", fill)?;
        writer.finish()
    });
    written.expect("the names are ours, or have been checked")
}

fn child(parent: &mut FdtWriter, name: &str, fill: impl FnOnce(&mut FdtWriter) -> FdtResult) -> FdtResult {
    let node = parent.begin_node(name)?;
    fill(parent)?;
    parent.end_node(node)
}
