/* Pretends to be the NVIDIA driver, so that a CUDA build of torch runs its real set-up code on a
 * machine with no GPU. Built once, it serves as libcuda.so.1 and as libnvidia-ml.so.1, and is
 * preloaded to take over the few runtime calls that choose a device.
 *
 * It keeps the two habits that the device rules are about: the list of visible GPUs is fixed when
 * the driver starts, and a child forked after that is refused. Allocations and kernels fail.
 *
 * FAKE_GPUS: how many GPUs the host has. FAKE_USED_GIB: memory in use on each, out of 80.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OK 0
#define NOT_STARTED 3
#define NO_DEVICE 100
#define BAD_ORDINAL 101

static struct {
    pid_t process;
    int count;
    int physical[32];
} driver;

static _Thread_local int selected, pending_error;

static long setting(const char *name, long fallback) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : fallback;
}

static void read_visible_list(void) {
    const int present = setting("FAKE_GPUS", 1);
    const char *variable = getenv("CUDA_VISIBLE_DEVICES");
    if (variable == NULL) {
        for (int gpu = 0; gpu < present; gpu++) driver.physical[driver.count++] = gpu;
        return;
    }
    int gpu, length;
    while (driver.count < 32 && sscanf(variable, "%d%n", &gpu, &length) == 1) {
        if (gpu < 0 || gpu >= present) return;
        driver.physical[driver.count++] = gpu;
        variable += length + (variable[length] == ',');
    }
}

static int state(void) { return driver.process == getpid() ? OK : NOT_STARTED; }

int cuInit(unsigned unused) {
    if (driver.process == 0) {
        driver.process = getpid();
        read_visible_list();
    }
    return state();
}

int cuDeviceGetCount(int *out) { return *out = driver.count, state(); }
int cuDriverGetVersion(int *out) { return *out = 13000, OK; }
int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *on) { return *flags = *on = 0, OK; }

/* The runtime starts the driver on first use. */
static int touch(int ordinal) {
    int problem = cuInit(0);
    if (!problem && driver.count == 0) problem = NO_DEVICE;
    if (!problem && (unsigned)ordinal >= (unsigned)driver.count) problem = BAD_ORDINAL;
    if (problem) pending_error = problem;
    return problem;
}

int cudaDriverGetVersion(int *out) { return cuDriverGetVersion(out); }
int cudaGetDevice(int *out) { return *out = selected, touch(0); }

int cudaGetDeviceCount(int *out) {
    const int problem = touch(0);
    *out = problem ? 0 : driver.count;
    return problem;
}

int cudaSetDevice(int ordinal) {
    const int problem = touch(ordinal);
    selected = problem ? selected : ordinal;
    return problem;
}

int cudaGetLastError(void) {
    const int problem = pending_error;
    pending_error = OK;
    return problem;
}

/* The name is the struct's first field in every CUDA release; the rest stays as it is. */
int cudaGetDeviceProperties(char *name, int ordinal) {
    const int problem = touch(ordinal);
    if (!problem) snprintf(name, 256, "Fake GPU %d", driver.physical[ordinal]);
    return problem;
}
int cudaGetDeviceProperties_v2(char *name, int ordinal) {
    return cudaGetDeviceProperties(name, ordinal);
}

/* NVML. A handle points at the GPU's index. */
static int handles[32];

#define SUCCEEDS(name) int name(void) { return OK; }
SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlShutdown)

int nvmlDeviceGetCount_v2(int *out) { return *out = setting("FAKE_GPUS", 1), OK; }

int nvmlDeviceGetHandleByIndex_v2(int index, int **out) {
    handles[index % 32] = index;
    return *out = &handles[index % 32], OK;
}

int nvmlDeviceGetName(const int *gpu, char *out, unsigned room) {
    return snprintf(out, room, "Fake GPU %d", *gpu), OK;
}

int nvmlDeviceGetUUID(const int *gpu, char *out, unsigned room) {
    return snprintf(out, room, "GPU-fa4e%04d-0000-0000-0000-000000000000", *gpu), OK;
}

int nvmlDeviceGetMemoryInfo(const int *gpu, uint64_t *out) {
    const uint64_t total = UINT64_C(80) << 30, used = (uint64_t)setting("FAKE_USED_GIB", 0) << 30;
    return out[0] = total, out[1] = total - used, out[2] = used, OK;
}
