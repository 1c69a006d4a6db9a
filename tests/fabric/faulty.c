/*
 * A libfabric that makes its carrier misbehave. It passes every call on to the library REAL, and on the node that
 * streams it commits the fault that FI_TEST_FAULT names, once, well after the ranks' handshake.
 *
 * It knows the layout of the rings from ucx-tl-secure/fabric/src/layout.rs.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* The carrier's envelope and the stream's header precede the records. */
    RECORDS = 32 + 16,
    /* The test's messages have 1,000 bytes, and the fault strikes this one of them. */
    MESSAGE = 1000,
    VICTIM = 50,
    /* The outgoing ring begins one page into a port's memory, and the incoming one follows it. */
    PAGE = 4096,
    OUTGOING_CAPACITY = 2 << 20,
    INCOMING_CAPACITY = 1 << 20,
    INCOMING_PRODUCED = 256,
};

static struct fi_ops_fabric fabric_ops, real_fabric_ops;
static struct fi_ops_domain domain_ops, real_domain_ops;
static struct fi_ops_mr mr_ops, real_mr_ops;
static struct fi_ops_msg msg_ops, real_msg_ops;
static char *port_memory;

static void *real(const char *name)
{
    return dlsym(dlopen(REAL, RTLD_NOW), name);
}

static int is_fault(const char *name)
{
    return strcmp(getenv("FI_TEST_FAULT"), name) == 0;
}

/* Appends a frame to the rank's incoming ring, and moves the ring's index by `advance`. */
static void forge_frame(uint16_t kind, uint16_t slot, uint32_t length, uint64_t advance)
{
    uint64_t *produced = (uint64_t *)(port_memory + INCOMING_PRODUCED);
    char *frame = port_memory + PAGE + OUTGOING_CAPACITY + *produced % INCOMING_CAPACITY;
    uint16_t fields[4] = {kind, 1, 1, slot};

    memcpy(frame, fields, sizeof fields);
    memcpy(frame + sizeof fields, &length, sizeof length);
    __atomic_store_n(produced, *produced + advance, __ATOMIC_RELEASE);
    /* A genuine frame would take the place of this one, perhaps before the rank has looked. */
    for (;;)
        pause();
}

static ssize_t faulty_send(struct fid_ep *ep, const void *buffer, size_t length, void *descriptor, fi_addr_t to,
                           void *context)
{
    static char earlier[MESSAGE];
    static int messages;
    char *records = (char *)buffer + RECORDS;

    if (length < RECORDS + MESSAGE || length > 2 * MESSAGE || ++messages > VICTIM)
        return real_msg_ops.send(ep, buffer, length, descriptor, to, context);
    if (messages < VICTIM)
        memcpy(earlier, records, MESSAGE);
    else if (is_fault("alter"))
        records[MESSAGE / 2] ^= 1;
    else if (is_fault("replay"))
        memcpy(records, earlier, MESSAGE);
    else if (is_fault("cut"))
        length = RECORDS;
    else if (is_fault("lose"))
        length = 0;
    else if (is_fault("index"))
        forge_frame(4, 0, 0, 1ULL << 40);
    else if (is_fault("length"))
        forge_frame(2, 0, 1 << 30, 64);
    else if (is_fault("slot"))
        forge_frame(3, 60000, 100, 64);
    return real_msg_ops.send(ep, buffer, length, descriptor, to, context);
}

static int register_memory(struct fid *domain, const void *start, size_t length, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **mr, void *context)
{
    if (length == OUTGOING_CAPACITY && !port_memory)
        port_memory = (char *)start - PAGE;
    return real_mr_ops.reg(domain, start, length, access, offset, key, flags, mr, context);
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
    int status = real_domain_ops.endpoint(domain, info, ep, context);

    if (status == 0) {
        msg_ops = real_msg_ops = *(*ep)->msg;
        msg_ops.send = faulty_send;
        (*ep)->msg = &msg_ops;
    }
    return status;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
    int status = real_fabric_ops.domain(fabric, info, domain, context);

    if (status == 0) {
        domain_ops = real_domain_ops = *(*domain)->ops;
        domain_ops.endpoint = open_endpoint;
        (*domain)->ops = &domain_ops;
        mr_ops = real_mr_ops = *(*domain)->mr;
        mr_ops.reg = register_memory;
        (*domain)->mr = &mr_ops;
    }
    return status;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context)
{
    int status = ((__typeof__(fi_fabric) *)real("fi_fabric"))(attributes, fabric, context);

    if (status == 0) {
        fabric_ops = real_fabric_ops = *(*fabric)->ops;
        fabric_ops.domain = open_domain;
        (*fabric)->ops = &fabric_ops;
    }
    return status;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **info)
{
    return ((__typeof__(fi_getinfo) *)real("fi_getinfo"))(version, node, service, flags, hints, info);
}

struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    return ((__typeof__(fi_dupinfo) *)real("fi_dupinfo"))(info);
}

void fi_freeinfo(struct fi_info *info)
{
    ((__typeof__(fi_freeinfo) *)real("fi_freeinfo"))(info);
}

const char *fi_strerror(int error)
{
    return ((__typeof__(fi_strerror) *)real("fi_strerror"))(error);
}
