/* The drivers' ring, built for this machine: against an honest end, and against one that writes what it likes. */
#include <assert.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef uint8_t u8;
typedef uint32_t u32;
#define __user
#define MAILBOX_SIZE 4096

static int checked_copy(void *to, const void *from, size_t length);
#define copy_from_user checked_copy
#define copy_to_user checked_copy

#include "../../enclave-guest/kitten/drivers/ring.h"

static struct ring ring;
static u8 frame[MAILBOX_SIZE];

static bool within(const void *place, size_t length, const void *start, size_t size)
{
    return length <= size && (uintptr_t)place - (uintptr_t)start <= size - length;
}

static int checked_copy(void *to, const void *from, size_t length)
{
    bool pushing = from == frame;
    assert(within(pushing ? to : from, length, ring.slots, sizeof(ring.slots)));
    assert(within(pushing ? from : to, length, frame, sizeof(frame)));
    memcpy(to, from, length);
    return 0;
}

static void frames_arrive_in_order_across_the_counters_wrap(void)
{
    struct ring_end writer = {&ring, UINT32_MAX - 40}, reader = writer;
    ring.pushed = ring.popped = writer.position;
    for (int lap = 0; lap < 3; lap++) {
        for (long i = 1; i <= RING_SLOTS; i++) {
            memset(frame, lap + i, sizeof(frame));
            assert(ring_push(&writer, frame, 128 * i) == 128 * i);
        }
        assert(ring_push(&writer, frame, 1) == -EAGAIN);
        for (long i = 1; i <= RING_SLOTS; i++)
            assert(ring_pop(&reader, frame, sizeof(frame)) == 128 * i && frame[128 * i - 1] == lap + i);
        assert(ring_pop(&reader, frame, sizeof(frame)) == -EAGAIN);
    }
    assert(ring_push(&writer, frame, MAILBOX_SIZE + 1) == -EMSGSIZE);
    assert(ring_pop(&reader, frame, MAILBOX_SIZE - 1) == -EMSGSIZE);
}

static void a_lying_end_moves_no_copy_out_of_bounds(void)
{
    static const u32 lies[] = {0, 1, 31, 32, 33, 4096, 4097, 0x7fffffff, 0x80000000, UINT32_MAX};
    const size_t count = sizeof(lies) / sizeof(*lies);
    struct ring_end writer = {&ring, 0}, reader = writer;
    for (size_t i = 0; i < count * count * count; i++) {
        u32 length = lies[i % count];
        ring.popped = writer.position - lies[i / count % count];
        long pushed = ring_push(&writer, frame, sizeof(frame));
        assert(pushed == MAILBOX_SIZE || pushed == -EAGAIN);

        u32 ahead = lies[i / count / count];
        ring.pushed = reader.position + ahead;
        ring.lengths[reader.position % RING_SLOTS] = length;
        bool possible = ahead && length && length <= MAILBOX_SIZE;
        assert(ring_pop(&reader, frame, sizeof(frame)) == (possible ? (long)length : -EAGAIN));
    }
}

int main(void)
{
    static_assert(sizeof(struct rings) % 4096 == 0 && _Alignof(struct rings) == 4096, "only rings are shared");
    frames_arrive_in_order_across_the_counters_wrap();
    a_lying_end_moves_no_copy_out_of_bounds();
    puts("the ring holds");
    return 0;
}
