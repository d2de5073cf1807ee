/* The attributes of the probe's Python objects that the extension uses. Each struct is the base of a Python class.
 *
 * C and Python change the same fields, so either can take over at any point. The numbers are stored here, and not as
 * Python objects, because what a step costs is mostly the number of memory pages that it touches.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

typedef Py_ssize_t Int;

typedef struct { /* context.HookContext */
    PyObject_HEAD
    PyObject *timeline, *groups, *traffic, *profile_ranges;
} Context;

typedef struct { /* guard.Hook */
    PyObject_HEAD
    bool on;
} Hook;

typedef struct { /* slot.SlotWriter */
    PyObject_HEAD
    PyObject *live;
} Slot;

typedef struct { /* timing.clock.Clock */
    PyObject_HEAD
    double at;
    Int bucket, shown;
    PyObject *seconds, *counts, *slot, *device, *now;
} Clock;

typedef struct { /* timing.timeline.Timeline */
    PyObject_HEAD
    bool is_routine, passed_backward, expects_gradients, wants_input_size;
    Int steps, passes, passes_at_update, figures_at;
    unsigned long thread;
    PyObject *clock, *batches, *rates, *stated, *last_size;
} Timeline;

typedef struct { /* timing.batches.Batches */
    PyObject_HEAD
    bool will_sync;
    Int steps, backward_passes, last_passes, synced_passes, usual_passes;
    double preparing_seconds;
    PyObject *source, *last_claimed, *size, *step_size;
} Batches;

typedef struct { /* identity.groups.Groups */
    PyObject_HEAD
    bool has_news;
    PyObject *known;
} Groups;

typedef struct { /* identity.groups.KnownGroup */
    PyObject_HEAD
    Int ranks, position;
    PyObject *read_sequence;
} KnownGroup;

typedef struct { /* hooks.collective_calls.CollectiveCalls */
    PyObject_HEAD
    Int last_operation, _checked_bytes;
    PyObject *_context, *_hook, *_native_wait, *_work_type;
} Calls;

typedef struct { /* hooks.collective_calls.Method */
    PyObject_HEAD
    bool is_exchange, is_one_share;
    Int operation, bytes_at, position;
    PyObject *calls, *owner, *original, *wrapper, *disguised, *waiting_callers, *factors, *function;
    PyObject *options_type, *read_async;
    Int last_ranks; /* These two are not attributes. They hold the last lookup in `factors`. */
    double last_factor;
} Method;

typedef struct { /* routine.Routine */
    PyObject_HEAD
    bool _in_backward, _is_stepping, _waits, _has_replicas;
    Int _source, _batch_length, _first_group, _group_count, _first_rate, _gradient_measurement;
    double _due_step, _deadline, _gradient_bytes, _gradient_bus_bytes;
    PyObject *_context, *_hook, *_batch_shape, *_batch_dtype, *_batch_size, *_model, *_group, *_optimizer, *_carrier;
} Routine;

#define STRUCTS(X) \
    X(Batches) X(Calls) X(Clock) X(Context) X(Groups) X(Hook) X(KnownGroup) X(Method) X(Routine) X(Slot) X(Timeline)

#define AS_KIND(name) name##_KIND,
enum { STRUCTS(AS_KIND) KINDS };

/* `object` as a pointer to this struct. If it is none, that is NULL with TypeError set. */
#define AS(name, object) ((name *)as_kind(name##_KIND, object))

extern PyTypeObject *checked_classes[KINDS];
void *check_kind(int kind, PyObject *object);

static inline void *as_kind(int kind, PyObject *object)
{
    return Py_IS_TYPE(object, checked_classes[kind]) ? object : check_kind(kind, object);
}

/* A `Method` stands in for the method that it describes. */
PyObject *bind_collective(PyObject *method, PyObject *group, PyObject *owner);

int add_field_types(PyObject *module);
