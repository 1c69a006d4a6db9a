// SPDX-License-Identifier: GPL-2.0-only
/* The requests of /dev/secmpi-vms, in the primary: the relay runs the secondaries, and trades frames with them. */
#include "secmpi.h"
#include "ring.h"

#define MAX_SECONDARIES 8
/* Each is a detour for the VM that owns the core. It notices its own timer only then. */
#define OWN_CORE_TICKS 20

static struct secondary {
	/* They have no ring until the VM has offered one. */
	struct ring_end incoming, outgoing;
	/* What runs it, once it has moved to its own core. */
	struct task_struct *thread;
	volatile bool is_roused, is_paused, is_down;
} secondaries[MAX_SECONDARIES];

/* The relay, on the first core, still moves this VM's frames. Its only message from now on is its last. */
static int own_core(void *argument)
{
	struct secondary *secondary = argument;
	u32 vm = PRIMARY_VM + 1 + (secondary - secondaries);

	set_core_ticks(OWN_CORE_TICKS);
	for (;;) {
		u32 stop = FFA_MSG_WAIT;

		secondary->is_roused = false;
		RING_FENCE();
		if (!secondary->is_paused && !secondary->is_down)
			stop = hvc(FFA_RUN, vm << 16, 0, 0).function;
		if (stop == FFA_MSG_SEND)
			hvc(FFA_RX_RELEASE, 0, 0, 0);
		if (stop == FFA_MSG_SEND || stop == FFA_ERROR)
			secondary->is_down = true;
		if (stop == FFA_MSG_WAIT || stop == HAFNIUM_WAIT_FOR_INTERRUPT)
			nap_unless(secondary->is_roused);
		give_way();
	}
	return 0;
}

static long accept_rings(struct secondary *secondary, u16 vm)
{
	u64 handle = *(u64 *)secmpi_rx, address;
	struct rings *rings;

	hvc(FFA_RX_RELEASE, 0, 0, 0);
	if (secondary->incoming.ring || secmpi_accept_pages(vm, handle, RING_PAGES, &address))
		return SECMPI_DOWN;
	rings = map_memory(address, sizeof(*rings));
	if (!rings)
		return -ENOMEM;
	secondary->incoming.ring = &rings->to_primary;
	secondary->outgoing.ring = &rings->to_secondary;
	return SECMPI_RUNNABLE;
}

static long take_frame(struct secmpi_transfer *transfer, size_t length)
{
	long outcome = SECMPI_SENT;

	if (length == 0)
		outcome = SECMPI_DOWN;
	else if (length > transfer->length)
		outcome = -EMSGSIZE;
	else if (copy_to_user((void __user *)transfer->buffer, secmpi_rx, length))
		outcome = -EFAULT;
	transfer->length = length;
	hvc(FFA_RX_RELEASE, 0, 0, 0);
	return outcome;
}

static long enter(struct secondary *secondary, struct secmpi_transfer *transfer)
{
	struct hvc_result stop;

	/* A VM boots here, since the mailbox serves one core at a time. */
	if (transfer->core && secondary->incoming.ring) {
		secondary->thread = secondary->thread ?: start_on_core(transfer->core, own_core, secondary);
		return !secondary->thread || secondary->is_down ? SECMPI_DOWN : SECMPI_ASLEEP;
	}
	stop = hvc(FFA_RUN, (u32)transfer->vm << 16 | transfer->vcpu, 0, 0);
	switch (stop.function) {
	case FFA_MSG_SEND:
		/* A message from one secondary to another is Hafnium's to deliver. */
		if ((u16)stop.arg1 != PRIMARY_VM)
			return SECMPI_RUNNABLE;
		return stop.arg3 == sizeof(u64) ? accept_rings(secondary, transfer->vm) : take_frame(transfer, stop.arg3);
	case FFA_MSG_WAIT:
	case HAFNIUM_WAIT_FOR_INTERRUPT:
		return SECMPI_ASLEEP;
	case FFA_ERROR:
		/* Hafnium gives the same error for a vCPU that is off, aborted or absent. */
		return SECMPI_DOWN;
	}
	return SECMPI_RUNNABLE;
}

/* A VM runs again only once its ring is empty. */
static long run(struct secondary *secondary, struct secmpi_transfer *transfer)
{
	long result;

	if (!ring_has_frame(&secondary->incoming)) {
		result = enter(secondary, transfer);
		if ((result != SECMPI_RUNNABLE && result != SECMPI_ASLEEP) || !ring_has_frame(&secondary->incoming))
			return result;
	}
	result = ring_pop(&secondary->incoming, (void __user *)transfer->buffer, transfer->length);
	if (result < 0)
		return result == -EAGAIN ? SECMPI_RUNNABLE : result;
	transfer->length = result;
	return ring_has_frame(&secondary->incoming) ? SECMPI_SENT_OF_MANY : SECMPI_SENT;
}

static long deliver(struct secondary *secondary, const struct secmpi_transfer *transfer)
{
	const void __user *frame = (void __user *)transfer->buffer;
	struct ring *ring = secondary->outgoing.ring;
	long result;

	if (!ring)
		return secmpi_send(transfer->vm, frame, transfer->length);
	result = ring_push(&secondary->outgoing, frame, transfer->length);
	if (ring->asleep) {
		ring->asleep = false;
		hvc(HAFNIUM_INJECT_INTERRUPT, transfer->vm, 0, RING_DOORBELL);
		secondary->is_roused = true;
		if (secondary->thread)
			rouse(secondary->thread);
	}
	return result;
}

long secmpi_vms_request(struct file *file, unsigned int request, unsigned long argument)
{
	struct secmpi_transfer transfer;
	struct secondary *secondary;
	long outcome;

	if (request != SECMPI_RUN && request != SECMPI_DELIVER && request != SECMPI_PAUSE)
		return -ENOTTY;
	if (copy_from_user(&transfer, (void __user *)argument, sizeof(transfer)))
		return -EFAULT;
	if (transfer.vm <= PRIMARY_VM || transfer.vm > PRIMARY_VM + MAX_SECONDARIES)
		return -EINVAL;
	secondary = &secondaries[transfer.vm - PRIMARY_VM - 1];
	if (request == SECMPI_DELIVER)
		return deliver(secondary, &transfer);
	if (request == SECMPI_PAUSE) {
		secondary->is_paused = transfer.length;
		return 0;
	}
	outcome = run(secondary, &transfer);
	return copy_to_user((void __user *)argument, &transfer, sizeof(transfer)) ? -EFAULT : outcome;
}
