// SPDX-License-Identifier: GPL-2.0-only
/* Makes /dev/secmpi-vms in a Linux primary. The module cannot be unloaded. */
#include "../secmpi.h"
#include <linux/interrupt.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/of.h>
#include <linux/of_irq.h>

/* The place of the EL2 timer among the interrupts of an "arm,armv8-timer" node. */
#define HYPERVISOR_TIMER 3

static const struct file_operations vms_operations = { .owner = THIS_MODULE, .unlocked_ioctl = secmpi_vms_request };
static struct miscdevice device = { .minor = MISC_DYNAMIC_MINOR, .name = "secmpi-vms", .fops = &vms_operations };
static DEFINE_PER_CPU(u8, timer_cookie);

/* The interrupt's work is done by arriving: it takes the core from a secondary. */
static irqreturn_t timer_interrupt(int irq, void *unused)
{
	return IRQ_HANDLED;
}

static void enable_on_core(void *irq)
{
	enable_percpu_irq(*(unsigned int *)irq, IRQ_TYPE_NONE);
}

/* While a secondary runs, Hafnium keeps Linux's next tick in the EL2 timer, whose interrupt Linux leaves off. */
static int enable_hypervisor_timer(void)
{
	struct device_node *timer = of_find_compatible_node(NULL, NULL, "arm,armv8-timer");
	unsigned int irq = timer ? irq_of_parse_and_map(timer, HYPERVISOR_TIMER) : 0;

	of_node_put(timer);
	if (!irq || request_percpu_irq(irq, timer_interrupt, "secmpi-vms", &timer_cookie))
		return -ENODEV;
	on_each_cpu(enable_on_core, &irq, true);
	return 0;
}

static int __init primary_init(void)
{
	if (own_vm() != PRIMARY_VM || secmpi_map_mailbox() || enable_hypervisor_timer())
		return -ENODEV;
	return misc_register(&device);
}

module_init(primary_init);
MODULE_DESCRIPTION("Runs Hafnium's secondary VMs for secmpi's relay");
MODULE_LICENSE("GPL");
