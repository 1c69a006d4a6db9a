/* The memory of the stand-in GPU, and the driver's calls that allocate, describe, copy and share it.
 *
 * Each allocation is a file that is mapped twice. The program gets a mapping without any access, so the processor
 * faults on a device pointer, as it does with a real GPU. Only the copying calls know the other mapping.
 * The files lie in the working directory, which all nodes of a test share. That stands in for NVLink.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"

#define MAX_ALLOCATIONS 256

enum { MEMORY_TYPE_DEVICE = 2 };
enum {
    POINTER_CONTEXT = 1,
    POINTER_MEMORY_TYPE = 2,
    POINTER_BUFFER_ID = 7,
    POINTER_IS_MANAGED = 8,
    POINTER_DEVICE_ORDINAL = 9,
    POINTER_IS_LEGACY_IPC_CAPABLE = 10,
    POINTER_ALLOWED_HANDLE_TYPES = 14,
    POINTER_MEMPOOL_HANDLE = 17,
};

/* CUDA's CUipcMemHandle, whose 64 bytes are the driver's to fill. */
struct handle {
    char file[24];
    char node[32];
    size_t length;
};
_Static_assert(sizeof(struct handle) == 64, "callers pass it by value");

struct allocation {
    /* It is 0 in a free place of the table. */
    CUdeviceptr address;
    char *contents;
    unsigned long long id;
    struct handle handle;
    /* The route of a copy between this allocation and one of this process's own. */
    enum route distance;
};

unsigned long stand_in_bytes_copied_for_ucx[ROUTES];

static struct allocation allocations[MAX_ALLOCATIONS];
static unsigned long long last_id;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

/* Returns the allocation that holds the address, or null if that is host memory. */
static struct allocation *find(CUdeviceptr address)
{
    struct allocation *found = NULL;

    pthread_mutex_lock(&table_lock);
    for (struct allocation *one = allocations; one < allocations + MAX_ALLOCATIONS && !found; one++)
        if (one->address && address >= one->address && address - one->address < one->handle.length)
            found = one;
    pthread_mutex_unlock(&table_lock);
    return found;
}

/* Maps an allocation's file, and closes it. */
static CUresult map(CUdeviceptr *address, int file, struct handle handle, enum route distance)
{
    void *forbidden = mmap(NULL, handle.length, PROT_NONE, MAP_SHARED, file, 0);
    void *contents = mmap(NULL, handle.length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CUresult result = OUT_OF_MEMORY;

    close(file);
    if (forbidden == MAP_FAILED || contents == MAP_FAILED)
        return OUT_OF_MEMORY;
    *address = (CUdeviceptr)forbidden;
    pthread_mutex_lock(&table_lock);
    for (struct allocation *one = allocations; one < allocations + MAX_ALLOCATIONS && result != SUCCESS; one++) {
        if (!one->address) {
            *one = (struct allocation){*address, contents, ++last_id, handle, distance};
            result = SUCCESS;
        }
    }
    pthread_mutex_unlock(&table_lock);
    return result;
}

static CUresult unmap(CUdeviceptr address)
{
    struct allocation *place = find(address);

    if (!place || place->address != address)
        return INVALID_VALUE;
    struct allocation old = *place;
    pthread_mutex_lock(&table_lock);
    place->address = 0;
    pthread_mutex_unlock(&table_lock);
    munmap((void *)old.address, old.handle.length);
    munmap(old.contents, old.handle.length);
    if (old.distance == WITHIN_PROCESS)
        unlink(old.handle.file);
    return SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t length)
{
    struct handle handle = {.file = "device-memory-XXXXXX", .length = length};

    gethostname(handle.node, sizeof handle.node - 1);
    int file = mkstemp(handle.file);
    if (file < 0 || ftruncate(file, length) != 0)
        return OUT_OF_MEMORY;
    return map(address, file, handle, WITHIN_PROCESS);
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    return unmap(address);
}

CUresult cuIpcGetMemHandle(struct handle *handle, CUdeviceptr address)
{
    struct allocation *allocation = find(address);

    if (!allocation)
        return INVALID_VALUE;
    *handle = allocation->handle;
    return SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, struct handle handle, unsigned flags)
{
    char node[sizeof handle.node] = "";

    gethostname(node, sizeof node - 1);
    bool is_on_this_node = strcmp(node, handle.node) == 0;
    if (!is_on_this_node && !getenv(NVLINK_VARIABLE))
        return INVALID_VALUE;
    int file = open(handle.file, O_RDWR);
    if (file < 0)
        return INVALID_VALUE;
    return map(address, file, handle, is_on_this_node ? WITHIN_NODE : BETWEEN_NODES);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    return unmap(address);
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *length, CUdeviceptr address)
{
    struct allocation *allocation = find(address);

    if (!allocation)
        return NOT_FOUND;
    if (start)
        *start = allocation->address;
    if (length)
        *length = allocation->handle.length;
    return SUCCESS;
}

/* Host memory has no allocation, and gets zeros. */
static CUresult describe(void *value, int attribute, const struct allocation *allocation)
{
    switch (attribute) {
    case POINTER_CONTEXT:
        *(CUcontext *)value = allocation ? THE_CONTEXT : NULL;
        return SUCCESS;
    case POINTER_MEMORY_TYPE:
        *(unsigned *)value = allocation ? MEMORY_TYPE_DEVICE : 0;
        return SUCCESS;
    case POINTER_BUFFER_ID:
        *(unsigned long long *)value = allocation ? allocation->id : 0;
        return SUCCESS;
    case POINTER_IS_LEGACY_IPC_CAPABLE:
        *(int *)value = allocation != NULL;
        return SUCCESS;
    case POINTER_IS_MANAGED:
    case POINTER_DEVICE_ORDINAL:
        *(int *)value = 0;
        return SUCCESS;
    case POINTER_ALLOWED_HANDLE_TYPES:
        *(unsigned long long *)value = 0;
        return SUCCESS;
    case POINTER_MEMPOOL_HANDLE:
        *(void **)value = NULL;
        return SUCCESS;
    default:
        return NOT_SUPPORTED;
    }
}

CUresult cuPointerGetAttribute(void *value, int attribute, CUdeviceptr address)
{
    struct allocation *allocation = find(address);

    return allocation ? describe(value, attribute, allocation) : INVALID_VALUE;
}

/* Unlike the call for one attribute, this one succeeds for host memory. */
CUresult cuPointerGetAttributes(unsigned count, const int *attributes, void **values, CUdeviceptr address)
{
    struct allocation *allocation = find(address);
    CUresult result = SUCCESS;

    for (unsigned index = 0; index < count && result == SUCCESS; index++)
        result = describe(values[index], attributes[index], allocation);
    return result;
}

/* Returns where the bytes at an address really are. A copy that passes the end of an allocation ends the process. */
static void *resolve(const struct allocation *allocation, CUdeviceptr address, size_t length)
{
    if (!allocation)
        return (void *)address;
    size_t offset = address - allocation->address;
    if (length > allocation->handle.length - offset) {
        fprintf(stderr, "stand-in GPU: a copy of %zu bytes passes the end of its allocation\n", length);
        abort();
    }
    return allocation->contents + offset;
}

static bool is_in_ucx(const void *code)
{
    Dl_info library;

    return dladdr(code, &library) && strstr(library.dli_fname, "libuct_cuda");
}

static enum route route_of(const struct allocation *target, const struct allocation *source)
{
    if (target && target->distance != WITHIN_PROCESS)
        return target->distance;
    if (source && source->distance != WITHIN_PROCESS)
        return source->distance;
    if (source && target)
        return WITHIN_PROCESS;
    return source ? TO_HOST : TO_DEVICE;
}

/* Every copy is complete when its call returns, so streams and events have nothing to wait for. */
static CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t length, const void *caller)
{
    struct allocation *target = find(to);
    struct allocation *source = find(from);

    memmove(resolve(target, to, length), resolve(source, from, length), length);
    if ((target || source) && is_in_ucx(caller))
        __atomic_fetch_add(&stand_in_bytes_copied_for_ucx[route_of(target, source)], length, __ATOMIC_RELAXED);
    return SUCCESS;
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t length)
{
    return copy(to, (CUdeviceptr)from, length, __builtin_return_address(0));
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t length)
{
    return copy((CUdeviceptr)to, from, length, __builtin_return_address(0));
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t length, void *stream)
{
    return copy(to, from, length, __builtin_return_address(0));
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t length, void *stream)
{
    return copy(to, from, length, __builtin_return_address(0));
}
