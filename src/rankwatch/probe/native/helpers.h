/* What the extension takes from Python, and its helpers for calling into Python.
 *
 * No helper returns an error. After the first exception, each one that could run Python code does nothing, and gives
 * NULL, 0 or false. So an entry point runs to its end, and then passes the exception to `fail`.
 */
#pragma once

#include "fields.h"

#define PROBE "rankwatch.probe."
#define SLOT "rankwatch.schema.slot:"

/* Python objects, and where to import them from. */
#define OBJECTS(X) \
    X(FINISHED_WORK, PROBE "hooks.collective_calls:FINISHED_WORK") \
    X(NOTHING, PROBE "timing.batches:NOTHING") \
    X(Tensor, "torch:Tensor") \
    X(cuda, PROBE "cuda") \
    X(is_grad_enabled, "torch:is_grad_enabled") \
    X(monotonic, "time:monotonic")

/* Integer constants, and where to import them from. */
#define BUCKET(X, name) X(name, PROBE "timing.buckets:" #name)
#define LIVE(X, name) X(name, SLOT "Live." #name)
#define COLUMN(X, name) X(COLUMN_##name, SLOT "Column." #name)
#define CONSTANTS(X) \
    BUCKET(X, BACKWARD) BUCKET(X, DATA) BUCKET(X, EXIT) BUCKET(X, FETCH) BUCKET(X, FORWARD) BUCKET(X, GAP) \
    BUCKET(X, OPTIMIZER) BUCKET(X, OTHER) BUCKET(X, STARTUP) BUCKET(X, WAIT) BUCKET(X, WORK) \
    LIVE(X, MARK_AT) LIVE(X, OPERATION) LIVE(X, PHASE) LIVE(X, PUBLISHED) LIVE(X, STEPS) LIVE(X, STEP_AT) \
    COLUMN(X, STEP) COLUMN(X, SECONDS) COLUMN(X, TIMED_STEPS) COLUMN(X, MEASURED) COLUMN(X, PHASES) \
    COLUMN(X, HOST_BOUND) COLUMN(X, SIZE) \
    X(MAX_RATES, SLOT "MAX_RATES") \
    X(RECORD_DOUBLES, SLOT "RECORD_DOUBLES") \
    X(RING_AT, SLOT "RING_AT") \
    X(RING_RECORDS, SLOT "RING_RECORDS") \
    X(SAMPLES, PROBE "timing.clock:SAMPLES") \
    X(TOKENS, PROBE "timing.clock:TOKENS") \
    X(ELEMENTS, PROBE "timing.clock:ELEMENTS") \
    X(ALL_REDUCE, PROBE "hooks.collective_calls:ALL_REDUCE") \
    X(ALL_REDUCE_AT, PROBE "traffic:ALL_REDUCE_AT") \
    X(ASYNCHRONOUS, PROBE "traffic:ASYNCHRONOUS") \
    X(BLOCKING, PROBE "traffic:BLOCKING") \
    X(LARGE_BYTES, PROBE "traffic:LARGE_BYTES") \
    X(REDUCTION, PROBE "hooks.backward:REDUCTION")

/* The names of methods, of keys, and of attributes that aren't in fields.h. */
#define NAMES(X) \
    X(__get__) X(_begin) X(_check_all_reduce) X(_check_loss) X(_end) X(_follow_step) X(_index_sampler) X(_is_aside) \
    X(_read_input) X(_read_rates) X(_register_hook_dict) X(_see_exchange) X(_tasks_outstanding) X(accumulate_grad) \
    X(add_size) X(count_gradients) X(dtype) X(end_backward) X(fail) X(follow_stream) X(grad_fn) X(is_capturing) \
    X(is_cpu) X(is_training_flow) X(lr) X(mark) X(move) X(nbytes) X(ndim) X(on_loss) X(param_groups) X(publish) \
    X(read) X(require_backward_grad_sync) X(see_options) X(shape) X(tolist) X(update) X(update_reducing_groups)

/* What `bind` has looked up. */
#define AS_OBJECT(name, ...) PyObject *name;
#define AS_INTEGER(name, path) int name;
extern struct Objects { OBJECTS(AS_OBJECT) } objects;
extern struct Names { NAMES(AS_OBJECT) } names;
extern struct Constants { CONSTANTS(AS_INTEGER) } constants;

extern PyMethodDef routine_functions[];

/* Raise TypeError, unless an exception is already set. */
__attribute__((cold)) void refuse(const char *what);

/* Pass the exception that is set to `hook.fail`. Returns false if it is the script's own, and so is still set. */
__attribute__((cold)) bool fail(PyObject *hook);

/* References. */

/* Declares a reference that is released at the end of its block. It may be NULL. */
#define OWNED __attribute__((cleanup(release))) PyObject *
static inline void release(PyObject **object) { Py_XDECREF(*object); }

static inline void assign(PyObject **field, PyObject *value)
{
    if (value != NULL && value != *field) Py_SETREF(*field, Py_NewRef(value));
}

/* Values. */

static inline Int as_int(PyObject *value)
{
    if (value != NULL && PyLong_Check(value)) return PyLong_AsSsize_t(value);
    refuse("a value that is not an int");
    return 0;
}

static inline double as_float(PyObject *value)
{
    if (value != NULL && PyFloat_Check(value)) return PyFloat_AS_DOUBLE(value);
    return value == NULL || PyErr_Occurred() ? 0 : PyFloat_AsDouble(value);
}

static inline bool is_true(PyObject *value)
{
    if (value == Py_True || value == Py_False || value == NULL) return value == Py_True;
    return !PyErr_Occurred() && PyObject_IsTrue(value) > 0;
}

static inline bool is_sequence(PyObject *value)
{
    return value != NULL && (PyList_CheckExact(value) || PyTuple_CheckExact(value));
}

/* The length of a list or a tuple. Anything else has none. */
static inline Int length(PyObject *items) { return is_sequence(items) ? Py_SIZE(items) : 0; }

/* A borrowed reference. */
static inline PyObject *item(PyObject *items, Int index)
{
    if (0 <= index && index < length(items)) return PySequence_Fast_GET_ITEM(items, index);
    refuse("an index that is out of range");
    return Py_None;
}

/* Calls into Python. Those that give an object give a new reference. */

static inline PyObject *attribute(PyObject *object, PyObject *name)
{
    return object == NULL || PyErr_Occurred() ? NULL : PyObject_GetAttr(object, name);
}

/* NULL, with no exception, if there is no such attribute. */
static inline PyObject *optional_attribute(PyObject *object, PyObject *name)
{
    PyObject *value = NULL;
#if PY_VERSION_HEX >= 0x030D0000
    if (!PyErr_Occurred()) PyObject_GetOptionalAttr(object, name, &value);
#else
    if (!PyErr_Occurred()) _PyObject_LookupAttr(object, name, &value);
#endif
    return value;
}

/* The same, also for RuntimeError. A nested tensor has no shape, and a sparse one has no `nbytes`. */
static inline PyObject *tensor_attribute(PyObject *tensor, PyObject *name)
{
    if (PyErr_Occurred()) return NULL;
    PyObject *value = optional_attribute(tensor, name);
    if (value == NULL && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_RuntimeError)) PyErr_Clear();
    return value;
}

static inline PyObject *call(PyObject *function) { return PyErr_Occurred() ? NULL : PyObject_CallNoArgs(function); }

/* pybind wraps a method in an `instancemethod`, and a call through that makes a tuple of the arguments. */
static inline PyObject *unwrapped(PyObject *function)
{
    return PyInstanceMethod_Check(function) ? PyInstanceMethod_GET_FUNCTION(function) : function;
}

static inline PyObject *call_with(PyObject *function, PyObject *argument)
{
    return PyErr_Occurred() ? NULL : PyObject_Vectorcall(unwrapped(function), &argument, 1, NULL);
}

/* `CALL_METHOD(name, object, arguments...)` */
#define CALL_METHOD(name, ...) \
    call_method(names.name, (void *[]){__VA_ARGS__}, sizeof((void *[]){__VA_ARGS__}) / sizeof(void *))

static inline PyObject *call_method(PyObject *name, void **arguments, size_t count)
{
    return PyErr_Occurred() ? NULL : PyObject_VectorcallMethod(name, (PyObject **)arguments, count, NULL);
}

/* These two release the new reference that they are given. */
static inline void discard(PyObject *result) { Py_XDECREF(result); }

static inline bool holds(PyObject *result)
{
    OWNED owned = result;
    return is_true(owned);
}

/* The probe's own state. */

/* `count` doubles of a memoryview, or NULL. A call into Python can replace the view, so never keep this across one. */
static inline double *doubles(PyObject *view, Int index, Int count)
{
    Py_buffer *buffer = PyMemoryView_Check(view) ? PyMemoryView_GET_BUFFER(view) : NULL;
    if (buffer && index >= 0 && index + count <= buffer->len / (Int)sizeof(double))
        return (double *)buffer->buf + index;
    refuse("a place outside its buffer");
    return NULL;
}

/* One double of a memoryview, to read or to assign. */
static inline double *cell(PyObject *view, Int index)
{
    static double nowhere;
    double *found = doubles(view, index, 1);
    return found ? found : &nowhere;
}

static inline PyObject *live_view(Clock *clock)
{
    Slot *slot = AS(Slot, clock->slot);
    return slot ? slot->live : Py_None;
}

/* One live field of the slot. */
static inline double *live(Clock *clock, Int index) { return cell(live_view(clock), index); }

/* `clock.now()`. Unless a test has replaced that, this reads Python's monotonic clock without making a float. */
static inline double read_time(Clock *clock)
{
#ifdef __linux__
    struct timespec time;
    if (clock->now == objects.monotonic && clock_gettime(CLOCK_MONOTONIC, &time) == 0)
        return (double)(time.tv_sec * 1000000000LL + time.tv_nsec) / 1e9;
#endif
    OWNED now = call(clock->now);
    return as_float(now);
}

static inline bool is_training_thread(Timeline *timeline) { return timeline->thread == PyThread_get_thread_ident(); }

/* `Groups.known.get(id(group))`, as a new reference or NULL. */
PyObject *known_group(Groups *groups, PyObject *group);

/* `Groups.update`. `known` is what `known_group` gave. */
void update_sequence(Groups *groups, Clock *clock, PyObject *group, PyObject *known);
