/* A stand-in for libnvidia-ml.so.1, built against NVIDIA's own nvml.h.
 *
 * Every answer comes from the file that NVML_STAND_IN names, read anew on each call. Its lines are
 * "GPU FIELD VALUE". A missing field is NOT_SUPPORTED, and the value "hang" never returns.
 * OLD_DRIVER leaves out the newer functions.
 */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIG 100 /* The MIG instance of GPU n is device MIG + n. */
#define INDEX(device) ((int)(intptr_t)(device) - 1)
#define HANDLE(index) ((nvmlDevice_t)(intptr_t)((index) + 1))

static nvmlReturn_t text(int gpu, const char *field, char *out, unsigned size) {
    char name[64], value[128];
    int index;
    nvmlReturn_t result = NVML_ERROR_NOT_SUPPORTED;
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    if (!file) return NVML_ERROR_DRIVER_NOT_LOADED;
    while (result && fscanf(file, "%d %63s %127[^\n]", &index, name, value) == 3) {
        if (index != gpu || strcmp(name, field)) continue;
        while (!strcmp(value, "hang")) sleep(1);
        snprintf(out, size, "%s", value);
        result = NVML_SUCCESS;
    }
    fclose(file);
    return result;
}

#define READ(device, field, target)                                           \
    do {                                                                      \
        char value[128];                                                      \
        nvmlReturn_t result = text(INDEX(device), field, value, sizeof value); \
        if (result) return result;                                            \
        (target) = strtoull(value, NULL, 0);                                  \
    } while (0)

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    return access(getenv("NVML_STAND_IN"), R_OK) ? NVML_ERROR_DRIVER_NOT_LOADED : NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result) { return "stand-in error"; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    char uuid[128];
    for (*count = 0; !text(*count, "uuid", uuid, sizeof uuid);) ++*count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    *device = HANDLE(index);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size) {
    return text(INDEX(device) % MIG, INDEX(device) < MIG ? "uuid" : "mig_uuid", uuid, size);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned size) {
    return text(INDEX(device), "name", name, size);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    char uuid[128];
    *count = text(INDEX(device), "mig_uuid", uuid, sizeof uuid) ? 0 : 7;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *instance) {
    *instance = HANDLE(MIG + INDEX(device));
    return index ? NVML_ERROR_NOT_FOUND : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *utilization) {
    READ(device, "utilization_percent", utilization->gpu);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *power) {
    READ(device, "power_mw", *power);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *clock) {
    READ(device, type == NVML_CLOCK_SM ? "sm_mhz" : "other_mhz", *clock);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *celsius) {
    READ(device, "celsius", *celsius);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    unsigned long long reserved;
    READ(device, "total_bytes", memory->total);
    READ(device, "used_bytes", memory->used);
    READ(device, "reserved_bytes", reserved);
    memory->used += reserved;
    return NVML_SUCCESS;
}

#ifdef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long *reasons) {
#else
nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *reasons) {
#endif
    READ(device, "clock_reasons", *reasons);
    return NVML_SUCCESS;
}

#ifndef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    READ(device, "total_bytes", memory->total);
    READ(device, "used_bytes", memory->used);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *reading) {
    if (reading->version != nvmlTemperature_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    READ(device, "celsius", reading->temperature);
    return NVML_SUCCESS;
}
#endif
