// SPDX-License-Identifier: GPL-2.0-only
/* The end of a secondary, when its agent exits or its kernel panics. */
#include "secmpi.h"

/* Tells the relay that this VM is gone, so that its peers need not wait for it. */
void secmpi_halt(void)
{
	local_irq_disable();
	/* The primary first takes what is left in the ring. */
	if (secmpi_uses_rings)
		hvc(FFA_YIELD, 0, 0, 0);
	hvc(FFA_MSG_SEND, (u32)own_vm() << 16 | PRIMARY_VM, 0, 0);
	for (;;)
		asm volatile("wfi");
}
