/* The few functions of NVML and of CUDA's driver that the suite calls. They answer from the file $SCRIPTED_GPUS.
 *
 * Its first line has the statuses of nvmlInit and cuInit. Each other line is a GPU, in the order of the bus:
 * the byte that fills its UUID, the status of its handle, its architecture, its total and free MiB, how busy it is
 * in percent (below 0 if it does not tell), and its name.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };
typedef unsigned long long bytes;
typedef struct { int id, status, arch, busy; bytes total, free; char name[64]; } Gpu;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } Process;

static Gpu gpus[8];
static int count, nvml_status, cuda_status;

static void load(void) {
    FILE *file = fopen(getenv("SCRIPTED_GPUS"), "r");
    fscanf(file, "%d %d", &nvml_status, &cuda_status);
    for (count = 0;; count++) {
        Gpu *g = &gpus[count];
        const char *row = "%x %d %d %llu %llu %d %63[^\n]";
        if (fscanf(file, row, &g->id, &g->status, &g->arch, &g->total, &g->free, &g->busy, g->name) < 7)
            break;
    }
    fclose(file);
}

int nvmlInitWithFlags(unsigned flags) { load(); return nvml_status; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "580.65"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *n) { *n = count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { *gpu = &gpus[index]; return gpus[index].status; }
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) { strcpy(text, gpu->name); return 0; }

int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
    text += sprintf(text, "GPU-");
    for (int i = 0; i < 16; i++) text += sprintf(text, i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", gpu->id);
    return 0;
}

int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) {
    *major = gpu->arch / 10;
    *minor = gpu->arch % 10;
    return 0;
}

int nvmlDeviceGetMemoryInfo(Gpu *gpu, bytes *memory) {
    memory[0] = gpu->total << 20;
    memory[1] = gpu->free << 20;
    return gpu->total ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned *percents) {
    percents[0] = gpu->busy;
    return gpu->busy < 0 ? NOT_SUPPORTED : 0;
}

/* Process 7 holds all that is not free. */
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *n, Process *processes) {
    *n = 1;
    if (!processes) return INSUFFICIENT_SIZE;
    *processes = (Process){7, gpu->total ? (gpu->total - gpu->free) << 20 : -1};
    return 0;
}

/* CUDA counts the fastest first, which here is the newest. */
static int newest_first(const void *a, const void *b) {
    const Gpu *one = a, *other = b;
    return one->arch == other->arch ? one->id - other->id : other->arch - one->arch;
}

int cuInit(unsigned flags) { load(); qsort(gpus, count, sizeof(Gpu), newest_first); return cuda_status; }
int cuDeviceGetCount(int *n) { *n = count; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, gpus[device].id, 16); return 0; }
