// SPDX-License-Identifier: GPL-2.0-only
/* /dev/secmpi-net, in the primary: whole Ethernet frames over a virtio network card (virtio 1.1, MMIO). */
#include "secmpi.h"
#include <lwk/interrupt.h>
#include <arch/io.h>

/* Section 4.2.2: the registers. */
enum {
	MAGIC = 0x00, VERSION = 0x04, DEVICE_ID = 0x08, DRIVER_FEATURES = 0x20, DRIVER_FEATURES_SELECT = 0x24,
	QUEUE_SELECT = 0x30, QUEUE_SIZE = 0x38, QUEUE_READY = 0x44, QUEUE_NOTIFY = 0x50, INTERRUPT_STATUS = 0x60,
	INTERRUPT_ACK = 0x64, STATUS = 0x70, QUEUE_DESCRIPTORS = 0x80, QUEUE_AVAILABLE = 0x90, QUEUE_USED = 0xa0,
	CONFIG = 0x100,
};
enum { ACKNOWLEDGE = 1, DRIVER = 2, DRIVER_OK = 4, FEATURES_OK = 8 };
enum { RECEIVE, TRANSMIT };
enum { GICD_GROUP = 0x80, GICD_ENABLE = 0x100, GICD_PRIORITY = 0x400, GICD_ROUTE = 0x6000 };

#define FEATURE_MAC		(1 << 5)
#define DEVICE_WRITES		2
#define NO_INTERRUPT		1
#define SLOTS			64
#define SLOT_SIZE		4352
#define NET_HEADER		12

/* Section 2.6: a split queue. Descriptor i always stands for slot i. */
struct queue {
	struct { u64 address; u32 length; u16 flags, next; } descriptors[SLOTS] __aligned(16);
	struct { u16 flags, index, ring[SLOTS], event; } available __aligned(4);
	volatile struct { u16 flags, index; struct { u32 id, length; } ring[SLOTS]; u16 event; } used __aligned(4);
	u16 taken;
	u8 slots[SLOTS][SLOT_SIZE] __aligned(16);
};

static struct queue queues[2];
static u8 *registers;

#define REGISTER(base, offset) (*(volatile u32 *)((base) + (offset)))
#define FENCE() asm volatile("dsb sy" ::: "memory")

static void offer(int which, u16 slot, u32 length)
{
	struct queue *queue = &queues[which];

	queue->descriptors[slot].length = length;
	queue->available.ring[queue->available.index % SLOTS] = slot;
	FENCE();
	queue->available.index++;
	FENCE();
	REGISTER(registers, QUEUE_NOTIFY) = which;
}

static bool frame_waits(void)
{
	return queues[RECEIVE].used.index != queues[RECEIVE].taken;
}

static ssize_t net_read(struct file *file, char __user *buffer, size_t capacity, loff_t *offset)
{
	struct queue *queue = &queues[RECEIVE];
	u32 slot, length;
	ssize_t result;

	if (!frame_waits())
		return -EAGAIN;
	FENCE();
	slot = queue->used.ring[queue->taken % SLOTS].id % SLOTS;
	length = queue->used.ring[queue->taken % SLOTS].length;
	queue->taken++;
	if (length < NET_HEADER || length > SLOT_SIZE || length - NET_HEADER > capacity)
		result = -EAGAIN;
	else if (copy_to_user(buffer, queue->slots[slot] + NET_HEADER, length - NET_HEADER))
		result = -EFAULT;
	else
		result = length - NET_HEADER;
	offer(RECEIVE, slot, SLOT_SIZE);
	return result;
}

static ssize_t net_write(struct file *file, const char __user *frame, size_t length, loff_t *offset)
{
	struct queue *queue = &queues[TRANSMIT];
	u16 slot = queue->available.index % SLOTS;

	if (length > SLOT_SIZE - NET_HEADER)
		return -EMSGSIZE;
	if ((u16)(queue->available.index - queue->used.index) >= SLOTS)
		return -EAGAIN;
	if (copy_from_user(queue->slots[slot] + NET_HEADER, frame, length))
		return -EFAULT;
	offer(TRANSMIT, slot, NET_HEADER + length);
	return length;
}

static long net_request(struct file *file, unsigned int request, unsigned long argument)
{
	u8 mac[6];

	switch (request) {
	case SECMPI_WAIT:
		nap_unless(frame_waits());
		return 0;
	case SECMPI_MAC:
		for (size_t i = 0; i < sizeof(mac); i++)
			mac[i] = *(volatile u8 *)(registers + CONFIG + i);
		return copy_to_user((void __user *)argument, mac, sizeof(mac)) ? -EFAULT : 0;
	}
	return -ENOTTY;
}

/* The interrupt's work is done by arriving: it takes the core from a secondary, or wakes it. */
static irqreturn_t net_interrupt(int irq, void *unused)
{
	REGISTER(registers, INTERRUPT_ACK) = REGISTER(registers, INTERRUPT_STATUS);
	return IRQ_HANDLED;
}

/* Kitten's GICv3 driver enables only a core's private interrupts, so the distributor is set up here. */
static int route_interrupt(u32 irq)
{
	struct device_node *gic = of_find_compatible_node(NULL, NULL, "arm,gic-v3");
	u8 *distributor;
	u64 address;

	if (!gic || of_property_read_u64(gic, "reg", &address))
		return -ENODEV;
	distributor = ioremap_nocache(address, 0x10000);
	irq_request(irq, net_interrupt, 0, "secmpi-net", NULL);
	REGISTER(distributor, GICD_GROUP + irq / 32 * 4) |= 1u << irq % 32;
	REGISTER(distributor, GICD_PRIORITY + irq / 4 * 4) &= ~(0xffu << irq % 4 * 8);
	*(volatile u64 *)(distributor + GICD_ROUTE + irq * 8) = 0;
	REGISTER(distributor, GICD_ENABLE + irq / 32 * 4) = 1u << irq % 32;
	return 0;
}

static void set_address(int offset, const volatile void *place)
{
	REGISTER(registers, offset) = (u32)__pa(place);
	REGISTER(registers, offset + 4) = (u64)__pa(place) >> 32;
}

static void set_up_queue(int which)
{
	struct queue *queue = &queues[which];

	for (int slot = 0; slot < SLOTS; slot++) {
		queue->descriptors[slot].address = __pa(queue->slots[slot]);
		queue->descriptors[slot].flags = which == RECEIVE ? DEVICE_WRITES : 0;
	}
	queue->available.flags = which == TRANSMIT ? NO_INTERRUPT : 0;
	REGISTER(registers, QUEUE_SELECT) = which;
	REGISTER(registers, QUEUE_SIZE) = SLOTS;
	set_address(QUEUE_DESCRIPTORS, queue->descriptors);
	set_address(QUEUE_AVAILABLE, &queue->available);
	set_address(QUEUE_USED, &queue->used);
	REGISTER(registers, QUEUE_READY) = 1;
}

/* Section 3.1.1. */
static int start_card(void)
{
	if (REGISTER(registers, MAGIC) != 0x74726976 || REGISTER(registers, VERSION) != 2 ||
	    REGISTER(registers, DEVICE_ID) != 1)
		return -ENODEV;
	REGISTER(registers, STATUS) = 0;
	REGISTER(registers, STATUS) = ACKNOWLEDGE | DRIVER;
	REGISTER(registers, DRIVER_FEATURES_SELECT) = 0;
	REGISTER(registers, DRIVER_FEATURES) = FEATURE_MAC;
	REGISTER(registers, DRIVER_FEATURES_SELECT) = 1;
	REGISTER(registers, DRIVER_FEATURES) = 1; /* VIRTIO_F_VERSION_1 */
	REGISTER(registers, STATUS) = ACKNOWLEDGE | DRIVER | FEATURES_OK;
	if (!(REGISTER(registers, STATUS) & FEATURES_OK))
		return -ENODEV;
	set_up_queue(RECEIVE);
	set_up_queue(TRANSMIT);
	REGISTER(registers, STATUS) = ACKNOWLEDGE | DRIVER | FEATURES_OK | DRIVER_OK;
	for (int slot = 0; slot < SLOTS; slot++)
		offer(RECEIVE, slot, SLOT_SIZE);
	return 0;
}

static const struct kfs_fops net_operations = { .read = net_read, .write = net_write, .unlocked_ioctl = net_request };

static int net_init(void)
{
	struct device_node *node = of_find_compatible_node(NULL, NULL, "virtio,mmio");
	u32 interrupt[3];
	u64 address;

	if (!node || of_property_read_u64(node, "reg", &address) ||
	    of_property_read_u32_array(node, "interrupts", interrupt, 3))
		return 0;
	registers = (u8 *)ioremap_nocache(address & PAGE_MASK, PAGE_SIZE) + (address & ~PAGE_MASK);
	if (start_card() || route_interrupt(32 + interrupt[1])) {
		printk(KERN_ERR "secmpi-net: no virtio 1 network card at %llx\n", address);
		return -ENODEV;
	}
	return kfs_create("/dev/secmpi-net", NULL, &net_operations, 0600, NULL, 0) ? 0 : -ENOMEM;
}

DRIVER_INIT("module", net_init);
