// SPDX-License-Identifier: GPL-2.0-only
/*
 * The console "secmpi_log": Hafnium's debug log, which the host reads in clear. The agent seals it before it takes
 * a job, since Kitten prints the agent's registers if that faults.
 */
#include "secmpi.h"
#include <lwk/console.h>

static bool sealed;

void secmpi_seal_log(void)
{
	sealed = true;
}

static void log_write(struct console *console, const char *text)
{
	if (!sealed)
		for (const char *next = text; *next; next++)
			hvc(HAFNIUM_DEBUG_LOG, *next, 0, 0);
	/* Kitten has no hook for a panic: this line is the only sign of one, and then it spins for ever. */
	if (strstr(text, "Kernel panic: ") && own_vm() != PRIMARY_VM)
		secmpi_halt();
}

static struct console log_console = { .name = "Hafnium debug log", .write = log_write };

static int log_init(void)
{
	console_register(&log_console);
	return 0;
}

DRIVER_INIT("console", log_init);
