/* A stand-in for libnvidia-ml.so.1, built against NVIDIA's own nvml.h.
 *
 * Every answer comes from the file that NVML_STAND_IN names, read anew on each call. Its lines are
 * "GPU FIELD VALUE". A missing field is NOT_SUPPORTED, the value "hang" never returns, and "error N" returns N.
 * A card with the field "lost" answers GPU_IS_LOST. "xids" and "pids" are lists, and each Xid is delivered once.
 * OLD_DRIVER leaves out the newer functions.
 */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MIG 100 /* The MIG instance of GPU n is device MIG + n. */
#define LINKS 18
#define INDEX(device) ((int)(intptr_t)(device) - 1)
#define HANDLE(index) ((nvmlDevice_t)(intptr_t)((index) + 1))

static nvmlReturn_t look_up(int gpu, const char *field, char *out, unsigned size) {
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

static nvmlReturn_t text(int gpu, const char *field, char *out, unsigned size) {
    char lost[128];
    if (!look_up(gpu, "lost", lost, sizeof lost)) return NVML_ERROR_GPU_IS_LOST;
    nvmlReturn_t result = look_up(gpu, field, out, size);
    return !result && !strncmp(out, "error ", 6) ? atoi(out + 6) : result;
}

/* The number at a position in a list, or 0 past its end. */
static unsigned long long nth(char *list, unsigned position) {
    while (position--) strtoull(list, &list, 0);
    return strtoull(list, NULL, 0);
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
    for (*count = 0; !look_up(*count, "uuid", uuid, sizeof uuid);) ++*count;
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

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) { return look_up(0, "driver", version, size); }

#define GETTER(function, type, field)                      \
    nvmlReturn_t function(nvmlDevice_t device, type *out) { \
        READ(device, field, *out);                         \
        return NVML_SUCCESS;                               \
    }

GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, "power_limit_mw")
GETTER(nvmlDeviceGetTotalEnergyConsumption, unsigned long long, "energy_mj")
GETTER(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, "pcie_generation")
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, "pcie_width")
GETTER(nvmlDeviceGetPcieReplayCounter, unsigned, "pcie_replays")

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *clock) {
    READ(device, type == NVML_CLOCK_SM ? "max_sm_mhz" : "other_mhz", *clock);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter,
                                         unsigned long long *count) {
    if (counter != NVML_VOLATILE_ECC) return NVML_ERROR_NOT_SUPPORTED;
    READ(device, type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "ecc_corrected" : "ecc_uncorrected", *count);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
    for (nvmlFieldValue_t *field = values; field < values + count; field++) {
        char kib[128] = "";
#ifndef OLD_DRIVER
        if (field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION) {
            char action[128] = "";
            field->nvmlReturn = text(INDEX(device), "recovery_action", action, sizeof action);
            field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
            field->value.uiVal = nth(action, 0);
            continue;
        }
#endif
        const char *name = field->fieldId == NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX   ? "nvlink_sent_kib"
                           : field->fieldId == NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX ? "nvlink_received_kib"
                                                                                     : "unknown";
        field->nvmlReturn = text(INDEX(device), name, kib, sizeof kib);
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        field->value.ullVal = nth(kib, 0) / (field->scopeId == UINT32_MAX ? 1 : LINKS);
    }
    return NVML_SUCCESS;
}

struct nvmlEventSet_st {
    nvmlDevice_t device;
    unsigned delivered;
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    *set = calloc(1, sizeof **set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    if (types != nvmlEventTypeXidCriticalError) return NVML_ERROR_NOT_SUPPORTED;
    set->device = device;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned milliseconds) {
    char xids[128];
    if (look_up(INDEX(set->device), "xids", xids, sizeof xids) || !nth(xids, set->delivered)) {
        usleep(milliseconds * 100); /* The real one may return early too. */
        return NVML_ERROR_TIMEOUT;
    }
    *event = (nvmlEventData_t){set->device, nvmlEventTypeXidCriticalError, nth(xids, set->delivered++), -1, -1};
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
    READ(device, "reserved_bytes", memory->reserved);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *correctable, unsigned *uncorrectable,
                                       unsigned *pending, unsigned *failed) {
    READ(device, "rows_correctable", *correctable);
    READ(device, "rows_uncorrectable", *uncorrectable);
    *pending = *failed = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {
    char pids[128];
    unsigned room = *count;
    if (text(INDEX(device), "pids", pids, sizeof pids)) pids[0] = 0;
    for (*count = 0; nth(pids, *count); ++*count)
        if (*count < room) infos[*count] = (nvmlProcessInfo_t){.pid = nth(pids, *count)};
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

struct nvmlGpmSample_st {
    nvmlDevice_t device;
    double taken_at;
};

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *support) {
    char percent[128];
    if (support->version != NVML_GPM_SUPPORT_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    support->isSupportedDevice = !text(INDEX(device), "sm_active_percent", percent, sizeof percent);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    *sample = calloc(1, sizeof **sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *sample = (struct nvmlGpmSample_st){device, now.tv_sec + now.tv_nsec / 1e9};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    if (request->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (!request->sample1->device || request->sample2->taken_at - request->sample1->taken_at <= 0.1)
        return NVML_ERROR_INVALID_ARGUMENT;
    for (nvmlGpmMetric_t *metric = request->metrics; metric < request->metrics + request->numMetrics; metric++) {
        char percent[128] = "";
        const char *name = metric->metricId == NVML_GPM_METRIC_SM_UTIL           ? "sm_active_percent"
                           : metric->metricId == NVML_GPM_METRIC_ANY_TENSOR_UTIL ? "tensor_active_percent"
                                                                                 : "unknown";
        metric->nvmlReturn = text(INDEX(request->sample2->device), name, percent, sizeof percent);
        metric->value = atof(percent);
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *reading) {
    if (reading->version != nvmlTemperature_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    READ(device, "celsius", reading->temperature);
    return NVML_SUCCESS;
}
#endif
