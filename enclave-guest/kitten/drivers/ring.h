/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Two rings of frames, in pages that a secondary shares with the primary.
 *
 * The other end may write anything there at any time. So each end keeps its own position in private, reads a length
 * once, and only ever copies whole frames in and out.
 */
#ifndef SECMPI_RING_H
#define SECMPI_RING_H

#define RING_SLOTS	32
/* The virtual interrupt with which the primary wakes a secondary. */
#define RING_DOORBELL	4

#define RING_FENCE()	__atomic_thread_fence(__ATOMIC_SEQ_CST)

struct ring {
	volatile u32 pushed, popped;
	/* Its reader waits for the doorbell. */
	volatile u32 asleep;
	volatile u32 lengths[RING_SLOTS];
	/* Aligned, so that the shared pages hold nothing but the rings. */
	u8 slots[RING_SLOTS][MAILBOX_SIZE] __attribute__((aligned(4096)));
};

struct rings {
	struct ring to_primary, to_secondary;
};

#define RING_PAGES	(sizeof(struct rings) / 4096)

struct ring_end {
	struct ring *ring;
	u32 position;
};

static inline bool ring_has_frame(const struct ring_end *end)
{
	return end->ring && end->ring->pushed != end->position;
}

static inline long ring_push(struct ring_end *end, const void __user *frame, size_t length)
{
	u32 slot = end->position % RING_SLOTS;

	if (length == 0 || length > MAILBOX_SIZE)
		return -EMSGSIZE;
	if (end->position - end->ring->popped >= RING_SLOTS)
		return -EAGAIN;
	RING_FENCE();
	if (copy_from_user(end->ring->slots[slot], frame, length))
		return -EFAULT;
	end->ring->lengths[slot] = length;
	RING_FENCE();
	end->ring->pushed = ++end->position;
	RING_FENCE();
	return length;
}

/* A frame whose length is impossible counts as lost. */
static inline long ring_pop(struct ring_end *end, void __user *buffer, size_t capacity)
{
	u32 slot = end->position % RING_SLOTS, length;
	long result = -EAGAIN;

	if (capacity < MAILBOX_SIZE)
		return -EMSGSIZE;
	if (!ring_has_frame(end))
		return -EAGAIN;
	RING_FENCE();
	length = end->ring->lengths[slot];
	if (length > 0 && length <= MAILBOX_SIZE)
		result = copy_to_user(buffer, end->ring->slots[slot], length) ? -EFAULT : (long)length;
	RING_FENCE();
	end->ring->popped = ++end->position;
	return result;
}

#endif
