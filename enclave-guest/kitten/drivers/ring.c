// SPDX-License-Identifier: GPL-2.0-only
/*
 * A secondary's end of its rings. Hafnium's mailbox gives the core to the primary for every frame. This does so once
 * for a burst: when the program has nothing left to read, or the ring is full. The primary's tick takes the rest.
 */
#include "secmpi.h"
#include "ring.h"
#include <lwk/interrupt.h>
#include <arch/irqchip.h>

bool secmpi_uses_rings;

static struct rings shared;
static struct ring_end outgoing = { &shared.to_primary }, incoming = { &shared.to_secondary };

static void yield_to_primary(void)
{
	hvc(FFA_YIELD, 0, 0, 0);
}

ssize_t secmpi_ring_read(char __user *buffer, size_t capacity)
{
	if (!ring_has_frame(&incoming) && outgoing.ring->popped != outgoing.position)
		yield_to_primary();
	return ring_pop(&incoming, buffer, capacity);
}

ssize_t secmpi_ring_write(const char __user *frame, size_t length)
{
	long result = ring_push(&outgoing, frame, length);

	if (result != -EAGAIN)
		return result;
	yield_to_primary();
	return ring_push(&outgoing, frame, length);
}

/* It may give a message that came by the mailbox before the primary knew of the rings. */
struct hvc_result secmpi_ring_wait(void)
{
	struct hvc_result message = { 0 };
	unsigned long flags;

	/* A masked interrupt still ends the wait, so no doorbell is lost between the test and the sleep. */
	local_irq_save(flags);
	incoming.ring->asleep = true;
	RING_FENCE();
	if (!ring_has_frame(&incoming))
		message = hvc(FFA_MSG_WAIT, 0, 0, 0);
	incoming.ring->asleep = false;
	local_irq_restore(flags);
	return message;
}

static irqreturn_t doorbell(int irq, void *unused)
{
	return IRQ_HANDLED;
}

/* The primary learns of the offer from a message that holds just the handle, which is shorter than any frame. */
int secmpi_start_rings(void)
{
	u64 handle;

	secmpi_uses_rings = true;
	irq_request(RING_DOORBELL, doorbell, 0, "secmpi-ring", NULL);
	irqchip_enable_irq(RING_DOORBELL, IRQ_EDGE_TRIGGERED);
	if (secmpi_offer_pages(PRIMARY_VM, __pa(&shared), RING_PAGES, &handle))
		return -EIO;
	*(u64 *)secmpi_tx = handle;
	return hvc(FFA_MSG_SEND, (u32)own_vm() << 16 | PRIMARY_VM, 0, sizeof(handle)).function == FFA_SUCCESS ? 0 : -EIO;
}
