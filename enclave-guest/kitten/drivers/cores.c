// SPDX-License-Identifier: GPL-2.0-only
/* Settings of each core that Kitten leaves as Hafnium resets them. */
#include "secmpi.h"
#include <lwk/smp.h>
#include <lwk/xcall.h>

/* UCX takes its time from the virtual counter, as programs may on Linux. */
#define EL0_VIRTUAL_COUNTER	(1 << 1)
/* Kitten reads a program's memory with plain loads, which fault if an exception has turned PAN on. */
#define LEAVE_PAN_ALONE		(1 << 23)
/* glibc and others ask for the size of a cache line, and clear or flush whole lines. */
#define EL0_CACHE_LINES		(1 << 14 | 1 << 15 | 1 << 26)

static void set_up_core(void *unused)
{
	u64 timer, system;

	asm volatile("mrs %0, cntkctl_el1; mrs %1, sctlr_el1" : "=r"(timer), "=r"(system));
	asm volatile("msr cntkctl_el1, %0; msr sctlr_el1, %1; isb"
		     :
		     : "r"(timer | EL0_VIRTUAL_COUNTER), "r"(system | LEAVE_PAN_ALONE | EL0_CACHE_LINES));
}

static int cores_init(void)
{
	return xcall_function(cpu_online_map, set_up_core, NULL, true);
}

DRIVER_INIT("module", cores_init);
