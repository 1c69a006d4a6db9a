// SPDX-License-Identifier: GPL-2.0-only
/*
 * /dev/secmpi-mailbox, a secondary's only way out: whole frames, to and from the primary alone.
 * The frames go through Hafnium's mailbox, or through ring.c if the VM's device tree says so.
 */
#include "secmpi.h"
#include <arch/unistd.h>
#include <arch/vsyscall.h>

/* A message that Hafnium has handed over, and that no read has taken yet. */
static bool holding;
static size_t held_length;

static void hold(struct hvc_result message)
{
	if (message.function != FFA_MSG_SEND)
		return;
	if ((u16)(message.arg1 >> 16) != PRIMARY_VM || message.arg3 > MAILBOX_SIZE) {
		hvc(FFA_RX_RELEASE, 0, 0, 0);
		return;
	}
	holding = true;
	held_length = message.arg3;
}

static ssize_t mailbox_read(struct file *file, char __user *buffer, size_t capacity, loff_t *offset)
{
	ssize_t result;

	if (!holding && secmpi_uses_rings)
		return secmpi_ring_read(buffer, capacity);
	if (!holding)
		hold(hvc(FFA_MSG_POLL, 0, 0, 0));
	if (!holding)
		return -EAGAIN;
	if (held_length > capacity)
		return -EMSGSIZE;
	result = copy_to_user(buffer, secmpi_rx, held_length) ? -EFAULT : (ssize_t)held_length;
	holding = false;
	hvc(FFA_RX_RELEASE, 0, 0, 0);
	return result;
}

static ssize_t mailbox_write(struct file *file, const char __user *frame, size_t length, loff_t *offset)
{
	return secmpi_uses_rings ? secmpi_ring_write(frame, length) : secmpi_send(PRIMARY_VM, frame, length);
}

static long mailbox_request(struct file *file, unsigned int request, unsigned long argument)
{
	switch (request) {
	case SECMPI_WAIT:
		if (!holding)
			hold(secmpi_uses_rings ? secmpi_ring_wait() : hvc(FFA_MSG_WAIT, 0, 0, 0));
		return 0;
	case SECMPI_SEAL:
		secmpi_seal_log();
		return 0;
	}
	return -ENOTTY;
}

static const struct kfs_fops mailbox_operations = {
	.read = mailbox_read,
	.write = mailbox_write,
	.unlocked_ioctl = mailbox_request,
};

static int mailbox_init(void)
{
	if (own_vm() == PRIMARY_VM)
		return 0;
	if (secmpi_map_mailbox())
		return -EIO;
	if (of_find_compatible_node(NULL, NULL, "secmpi,rings") && secmpi_start_rings())
		panic(SECMPI_INTERFACE ": Hafnium refused to share the rings with the primary");
	/* A secondary ends with its agent. */
	syscall_register(__NR_exit_group, (syscall_ptr_t)secmpi_halt);
	return kfs_create("/dev/secmpi-mailbox", NULL, &mailbox_operations, 0600, NULL, 0) ? 0 : -ENOMEM;
}

DRIVER_INIT("module", mailbox_init);
