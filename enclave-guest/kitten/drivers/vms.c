// SPDX-License-Identifier: GPL-2.0-only
/* /dev/secmpi-vms, in the primary: the relay runs the secondaries, and trades frames with them, through it. */
#include "secmpi.h"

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

static long run(struct secmpi_transfer *transfer)
{
	struct hvc_result stop = hvc(FFA_RUN, (u32)transfer->vm << 16 | transfer->vcpu, 0, 0);

	switch (stop.function) {
	case FFA_MSG_SEND:
		/* A message from one secondary to another is Hafnium's to deliver. */
		return (u16)stop.arg1 == PRIMARY_VM ? take_frame(transfer, stop.arg3) : SECMPI_RUNNABLE;
	case FFA_MSG_WAIT:
	case HAFNIUM_WAIT_FOR_INTERRUPT:
		return SECMPI_ASLEEP;
	case FFA_ERROR:
		/* Hafnium gives the same error for a vCPU that is off, aborted or absent. */
		return SECMPI_DOWN;
	}
	return SECMPI_RUNNABLE;
}

static long vms_request(struct file *file, unsigned int request, unsigned long argument)
{
	struct secmpi_transfer transfer;
	long outcome;

	if (request != SECMPI_RUN && request != SECMPI_DELIVER)
		return -ENOTTY;
	if (copy_from_user(&transfer, (void __user *)argument, sizeof(transfer)))
		return -EFAULT;
	if (request == SECMPI_DELIVER)
		return secmpi_send(transfer.vm, (void __user *)transfer.buffer, transfer.length);
	outcome = run(&transfer);
	return copy_to_user((void __user *)argument, &transfer, sizeof(transfer)) ? -EFAULT : outcome;
}

static const struct kfs_fops vms_operations = { .unlocked_ioctl = vms_request };

static int vms_init(void)
{
	if (own_vm() != PRIMARY_VM)
		return 0;
	if (secmpi_map_mailbox())
		return -EIO;
	return kfs_create("/dev/secmpi-vms", NULL, &vms_operations, 0600, NULL, 0) ? 0 : -ENOMEM;
}

DRIVER_INIT("module", vms_init);
