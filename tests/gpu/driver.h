/* The part of CUDA's driver API that the test program uses, and what the stand-in driver adds to it. */
#ifndef DRIVER_H
#define DRIVER_H

#include <stddef.h>

typedef int CUresult;
typedef int CUdevice;
typedef void *CUcontext;
typedef unsigned long long CUdeviceptr;

CUresult cuInit(unsigned flags);
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device);
CUresult cuCtxSetCurrent(CUcontext context);
CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t length);
CUresult cuMemFree_v2(CUdeviceptr address);
CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t length);
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t length);

/* The ways that a copy can take. */
enum route { TO_HOST, TO_DEVICE, WITHIN_PROCESS, WITHIN_NODE, BETWEEN_NODES, ROUTES };

/* How many bytes UCX has asked the driver to copy in this process, by route. */
extern unsigned long stand_in_bytes_copied_for_ucx[ROUTES];

/* If this variable is set, the GPUs of all nodes are joined by NVLink. */
#define NVLINK_VARIABLE "STAND_IN_NVLINK"

#endif
