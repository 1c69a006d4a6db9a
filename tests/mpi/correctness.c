/* Checks the data of point-to-point, derived-type, collective and one-sided calls. */
#include "common.h"

enum { MIB = 1 << 20, LARGEST = 64 * MIB };

static unsigned char *out, *in;
static int left, right;

/* Round the ring, between unaligned buffers. */
static void exchange(int length)
{
    MPI_Status status;
    int received;

    fill(out + 1, length, rank + length);
    memset(in, 0xee, length + 4);
    MPI_Sendrecv(out + 1, length, MPI_BYTE, right, 0, in + 3, length, MPI_BYTE, left, 0, WORLD, &status);
    MPI_Get_count(&status, MPI_BYTE, &received);
    CHECK(received == length && is_filled(in + 3, length, left + length));
    CHECK(in[2] == 0xee && in[length + 3] == 0xee);
}

static void point_to_point(void)
{
    for (int length = 1; length <= MIB; length *= 2)
        for (int step = -1; step <= 1; step++)
            exchange(length + step);
    exchange(5 * MIB + 17);
    exchange(LARGEST);
}

/* Many messages of mixed sizes are under way before any receive is posted; they must keep their order. */
static void unexpected_messages(void)
{
    enum { COUNT = 300, STRIDE = 100000 };
    static const int lengths[] = {8, 3000, STRIDE};
    MPI_Request sends[COUNT];

    for (int i = 0; i < COUNT; i++) {
        fill(out + i * STRIDE, lengths[i % 3], rank + i);
        MPI_Isend(out + i * STRIDE, lengths[i % 3], MPI_BYTE, right, 1, WORLD, &sends[i]);
    }
    MPI_Barrier(WORLD);
    for (int i = 0; i < COUNT; i++) {
        MPI_Recv(in, STRIDE, MPI_BYTE, MPI_ANY_SOURCE, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(is_filled(in, lengths[i % 3], left + i));
    }
    for (int i = 0; i < COUNT; i++)
        MPI_Wait(&sends[i], MPI_STATUS_IGNORE);
}

/* Blocks of 3 bytes, 7 apart at the sender and 5 apart at the receiver. */
static void derived_types(int blocks)
{
    MPI_Datatype sent, received;

    MPI_Type_vector(blocks, 3, 7, MPI_BYTE, &sent);
    MPI_Type_vector(blocks, 3, 5, MPI_BYTE, &received);
    MPI_Type_commit(&sent);
    MPI_Type_commit(&received);
    fill(out, 7 * blocks, rank);
    memset(in, 0, 5 * blocks);
    MPI_Sendrecv(out, 1, sent, right, 2, in, 1, received, left, 2, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 5 * blocks; i++)
        CHECK(in[i] == (i % 5 < 3 ? pattern(i / 5 * 7 + i % 5, left) : 0));
    MPI_Type_free(&sent);
    MPI_Type_free(&received);
}

static void collectives(int length)
{
    int *terms = (int *)out, *sums = (int *)in;
    MPI_Request request;

    fill(in, length, rank);
    MPI_Bcast(in, length, MPI_BYTE, size - 1, WORLD);
    CHECK(is_filled(in, length, size - 1));

    for (int i = 0; i < length; i++)
        terms[i] = i + rank;
    MPI_Allreduce(terms, sums, length, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; i < length; i++)
        CHECK(sums[i] == i * size + size * (size - 1) / 2);

    for (int peer = 0; peer < size; peer++)
        fill(out + peer * length, length, rank * size + peer);
    MPI_Alltoall(out, length, MPI_BYTE, in, length, MPI_BYTE, WORLD);
    for (int peer = 0; peer < size; peer++)
        CHECK(is_filled(in + peer * length, length, peer * size + rank));

    MPI_Iallgather(out, length, MPI_BYTE, in, length, MPI_BYTE, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int peer = 0; peer < size; peer++)
        CHECK(is_filled(in + peer * length, length, peer * size));
}

static void put_and_get(int length)
{
    MPI_Win window;

    MPI_Win_create(in, length, 1, MPI_INFO_NULL, WORLD, &window);
    fill(out, length, rank + 5);
    MPI_Win_fence(0, window);
    MPI_Put(out, length, MPI_BYTE, right, 0, length, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(is_filled(in, length, left + 5));

    MPI_Win_lock(MPI_LOCK_SHARED, left, 0, window);
    MPI_Get(out, length, MPI_BYTE, left, 0, length, MPI_BYTE, window);
    MPI_Win_unlock(left, window);
    CHECK(is_filled(out, length, (left + size - 1) % size + 5));
    MPI_Win_free(&window);
}

static void atomics(void)
{
    enum { ROUNDS = 20 };
    long counters[2] = {0, 0}, one = 1, ticket, tickets = 0, total = (long)ROUNDS * size;
    MPI_Win window;

    MPI_Win_create(counters, sizeof counters, sizeof one, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Accumulate(&one, 1, MPI_LONG, 0, 1, 1, MPI_LONG, MPI_SUM, window);
        MPI_Win_flush(0, window);
        tickets += ticket;
    }
    MPI_Win_unlock_all(window);
    MPI_Allreduce(MPI_IN_PLACE, &tickets, 1, MPI_LONG, MPI_SUM, WORLD);
    MPI_Win_free(&window);
    CHECK(tickets == total * (total - 1) / 2);
    CHECK(rank != 0 || (counters[0] == total && counters[1] == total));
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    begin();
    left = (rank + size - 1) % size;
    right = (rank + 1) % size;
    out = malloc(LARGEST + 8);
    in = malloc(LARGEST + 8);

    point_to_point();
    unexpected_messages();
    for (int length = 1; length <= 1000000; length *= 100) {
        derived_types(length);
        collectives(length);
        put_and_get(4 * length);
    }
    atomics();
    return end("correctness");
}
