// SPDX-License-Identifier: GPL-2.0-only
/*
 * /dev/secmpi-rank, in a secondary: the agent runs its rank here, in page tables of the agent's making, until the next
 * system call, fault or interrupt. So a rank reaches neither Kitten nor the agent's memory, and its crash is its own.
 */
#include "secmpi.h"
#include <lwk/aspace.h>
#include <arch/memory.h>

long secmpi_switch(struct secmpi_context *context);
extern char secmpi_vectors[];

static void use_tables(u64 pages, u64 vectors)
{
	asm volatile("dsb ishst; msr ttbr0_el1, %0; msr vbar_el1, %1; isb; tlbi vmalle1; ic iallu; dsb nsh; isb"
		     :
		     : "r"(pages), "r"(vectors)
		     : "memory");
}

static long enter(void __user *argument)
{
	static struct secmpi_context context;
	u64 pages, vectors;
	long is_foreign;

	if (copy_from_user(&context, argument, sizeof(context)))
		return -EFAULT;
	local_irq_disable();
	asm volatile("mrs %0, ttbr0_el1; mrs %1, vbar_el1" : "=r"(pages), "=r"(vectors));
	use_tables(context.table, (u64)secmpi_vectors);
	is_foreign = secmpi_switch(&context);
	use_tables(pages, vectors);
	local_irq_enable();
	if (copy_to_user(argument, &context, sizeof(context)))
		is_foreign = -EFAULT;
	memset(&context, 0, sizeof(context));
	return is_foreign;
}

static long describe(void __user *argument)
{
	struct secmpi_description description;
	paddr_t physical;

	if (copy_from_user(&description, argument, sizeof(description)) ||
	    aspace_virt_to_phys(MY_ID, description.address, &physical))
		return -EFAULT;
	description.address = physical;
	description.memory_type = MT_NORMAL;
	asm("mrs %0, id_aa64isar0_el1" : "=r"(description.features));
	return copy_to_user(argument, &description, sizeof(description)) ? -EFAULT : 0;
}

static long trade_pages(unsigned int request, void __user *argument)
{
	struct secmpi_pages pages;
	int error;

	if (copy_from_user(&pages, argument, sizeof(pages)))
		return -EFAULT;
	if (request == SECMPI_OFFER)
		error = secmpi_offer_pages(pages.vm, pages.address, pages.count, &pages.handle);
	else
		error = secmpi_accept_pages(pages.vm, pages.handle, pages.count, &pages.address);
	return error ?: copy_to_user(argument, &pages, sizeof(pages)) ? -EFAULT : 0;
}

static long rank_request(struct file *file, unsigned int request, unsigned long argument)
{
	switch (request) {
	case SECMPI_ENTER:
		return enter((void __user *)argument);
	case SECMPI_DESCRIBE:
		return describe((void __user *)argument);
	case SECMPI_OFFER:
	case SECMPI_ACCEPT:
		return trade_pages(request, (void __user *)argument);
	}
	return -ENOTTY;
}

static const struct kfs_fops rank_operations = { .unlocked_ioctl = rank_request };

static int rank_init(void)
{
	if (own_vm() == PRIMARY_VM)
		return 0;
	return kfs_create("/dev/secmpi-rank", NULL, &rank_operations, 0600, NULL, 0) ? 0 : -ENOMEM;
}

DRIVER_INIT("module", rank_init);
