/* The usual call of a process group's collective: by one of torch's functions, on one tensor, in the training flow.
 *
 * It does what the wrapper in hooks/collective_calls.py does, and leaves every other call to that wrapper.
 */

#include "helpers.h"

PyObject *known_group(Groups *groups, PyObject *group)
{
    static PyObject *last_group, *key; /* Most calls are on the same group as the last. Only its address is kept. */
    if (key == NULL || group != last_group) Py_XSETREF(key, PyLong_FromVoidPtr(last_group = group));
    return PyErr_Occurred() ? NULL : Py_XNewRef(PyDict_GetItemWithError(groups->known, key));
}

void update_sequence(Groups *groups, Clock *clock, PyObject *group, PyObject *known)
{
    KnownGroup *facts = known ? AS(KnownGroup, known) : NULL;
    if (facts == NULL || groups->has_news) {
        discard(CALL_METHOD(update, groups, group));
        return;
    }
    OWNED sequence = facts->position ? call_with(facts->read_sequence, group) : NULL;
    if (sequence != NULL && facts->position) *live(clock, facts->position) = (double)as_int(sequence);
}

/* The objects that one call works on. */
typedef struct {
    Method *method;
    Calls *calls;
    Context *context;
    Timeline *timeline;
    Clock *clock;
    Groups *groups;
    PyObject *device, *const *args;
    Int count; /* Of `args`. */
    double began_at;
} Call;

/* The call's arguments as a new tuple, for the probe's Python code. */
static PyObject *arguments_of(Call *call)
{
    PyObject *arguments = PyTuple_New(call->count);
    for (Int index = 0; arguments != NULL && index < call->count; index++)
        PyTuple_SET_ITEM(arguments, index, Py_NewRef(call->args[index]));
    return arguments;
}

/* The bytes of the one tensor that shows the call's size, or -1 if there is no such tensor. */
static Int bytes_of(Call *call)
{
    Int position = call->method->position;
    PyObject *tensors = position < call->count ? call->args[position] : Py_None;
    OWNED tensor = Py_NewRef(length(tensors) == 1 ? item(tensors, 0) : tensors);
    OWNED bytes = tensor_attribute(tensor, names.nbytes);
    return bytes != NULL && PyLong_CheckExact(bytes) ? as_int(bytes) : -1;
}

/* `options.asyncOp`, or NULL if the call's last argument has no such property. */
static PyObject *read_async(Method *method, PyObject *options)
{
    if ((PyObject *)Py_TYPE(options) != method->options_type) discard(CALL_METHOD(see_options, method, options));
    return method->read_async == Py_None ? NULL : call_with(method->read_async, options);
}

static double bus_factor(Method *method, Int ranks)
{
    if (ranks != method->last_ranks) {
        OWNED key = PyLong_FromSsize_t(ranks);
        OWNED factor = PyErr_Occurred() ? NULL : PyObject_GetItem(method->factors, key);
        method->last_factor = as_float(factor);
        method->last_ranks = factor ? ranks : 0;
    }
    return method->last_factor;
}

/* `Traffic.count_call`, and what the checks need to see. */
static void count_call(Call *call, Int size, Int ranks, bool is_async)
{
    Method *method = call->method;
    if (method->is_one_share) size *= ranks;
    bool is_large = size >= constants.LARGE_BYTES;
    bool overlaps = is_async || (is_large && holds(CALL_METHOD(_is_aside, call->context->traffic)));
    double bus_bytes = (double)size * bus_factor(method, ranks);
    *live(call->clock, method->bytes_at) += (double)size;
    *cell(call->clock->counts, overlaps ? constants.ASYNCHRONOUS : constants.BLOCKING) += bus_bytes;
    if (method->is_exchange) {
        OWNED operation = PyLong_FromSsize_t(method->operation);
        OWNED arguments = arguments_of(call);
        discard(CALL_METHOD(_see_exchange, call->calls, operation, arguments));
    } else if (method->operation == constants.ALL_REDUCE && size > call->calls->_checked_bytes) {
        OWNED bytes = PyLong_FromSsize_t(size);
        OWNED arguments = arguments_of(call);
        discard(CALL_METHOD(_check_all_reduce, call->calls, arguments, bytes));
    }
}

/* Whether the call may go on. The probe's exception only turns the hook off, but the script's must be raised. */
static inline bool may_go_on(Call *call) { return !PyErr_Occurred() || fail(call->calls->_hook); }

/* `Timeline.begin_call`, or `CollectiveCalls._begin` on a GPU. Returns the GPU's token for `end`, or else None. */
static PyObject *begin(Call *call, PyObject *is_async)
{
    if (call->device != Py_None) {
        OWNED operation = PyLong_FromSsize_t(call->method->operation);
        return CALL_METHOD(_begin, call->calls, call->device, operation, is_async);
    }
    call->began_at = read_time(call->clock);
    if (PyErr_Occurred()) return NULL;
    *live(call->clock, constants.MARK_AT) = call->began_at;
    *live(call->clock, constants.OPERATION) = (double)call->method->operation;
    return Py_NewRef(Py_None);
}

/* `Timeline.end_call`, or `CollectiveCalls._end` on a GPU. */
static void end(Call *call, PyObject *token, PyObject *work)
{
    Clock *clock = call->clock;
    if (call->device != Py_None) {
        discard(CALL_METHOD(_end, call->calls, call->device, token, work));
        return;
    }
    *live(clock, constants.OPERATION) = 0;
    double now = read_time(clock), seconds = now - call->began_at;
    if (PyErr_Occurred()) return;
    bool is_in_step = clock->bucket != constants.STARTUP && clock->bucket != constants.EXIT;
    *live(clock, constants.MARK_AT) = now;
    *cell(clock->seconds, is_in_step ? constants.WAIT : clock->bucket) += seconds;
    clock->at += seconds;
}

/* Gloo's synchronous calls return a Work, which torch's functions would only wait for. Do that here. */
static PyObject *waited_for(Calls *calls, PyObject *work)
{
    if ((PyObject *)Py_TYPE(work) != calls->_work_type) return Py_NewRef(work);
    OWNED done = call_with(calls->_native_wait, work);
    return done ? Py_NewRef(objects.FINISHED_WORK) : NULL;
}

/* Make the call that `begin` has begun, and end it. Torch's own exception goes on to the caller. */
static PyObject *launch(Call *call, PyObject *token, PyObject *known, bool is_async)
{
    OWNED work = PyObject_Vectorcall(unwrapped(call->method->original), call->args, call->count, NULL);
    OWNED result = NULL;
    if (work != NULL) {
        call->calls->last_operation = call->method->operation;
        update_sequence(call->groups, call->clock, call->args[0], known);
        bool waits = !is_async && call->device == Py_None;
        if (may_go_on(call)) result = waits ? waited_for(call->calls, work) : Py_NewRef(work);
    }
    OWNED kind = NULL;
    OWNED error = NULL;
    OWNED traceback = NULL;
    if (result == NULL) PyErr_Fetch(&kind, &error, &traceback);
    end(call, token, is_async && work != NULL ? work : Py_None);
    if (!may_go_on(call)) return NULL;
    if (result == NULL) PyErr_Restore(Py_XNewRef(kind), Py_XNewRef(error), Py_XNewRef(traceback));
    return Py_XNewRef(result);
}

/* A profile replaces `Timeline.begin_call`, to show each wait. */
static bool is_usual(Call *call)
{
    return call->count > 2 && call->context->profile_ranges == Py_None && !*live(call->clock, constants.OPERATION) &&
           (is_training_thread(call->timeline) || holds(CALL_METHOD(is_training_flow, call->timeline)));
}

/* `Method.function`. It takes its arguments as an array, which saves making a tuple. */
static PyObject *call_collective(PyObject *self, PyObject *const *args, Int count, PyObject *keywords)
{
    Call call = {.method = (Method *)self, .args = args, .count = count};
    Hook *hook = NULL;
    if (!(call.calls = AS(Calls, call.method->calls)) || !(hook = AS(Hook, call.calls->_hook))) return NULL;
    if (!hook->on || keywords != NULL) return PyObject_Vectorcall(call.method->wrapper, args, count, keywords);
    if (!(call.context = AS(Context, call.calls->_context))) return NULL;
    OWNED timeline = Py_NewRef(call.context->timeline);
    OWNED groups = Py_NewRef(call.context->groups);
    if (!(call.timeline = AS(Timeline, timeline)) || !(call.groups = AS(Groups, groups))) return NULL;
    if (!(call.clock = AS(Clock, call.timeline->clock))) return NULL;
    OWNED device = call.device = Py_NewRef(call.clock->device);

    OWNED known = is_usual(&call) ? known_group(call.groups, args[0]) : NULL;
    KnownGroup *facts = known ? AS(KnownGroup, known) : NULL;
    OWNED is_async = facts ? read_async(call.method, args[count - 1]) : NULL;
    Int size = is_async ? bytes_of(&call) : -1;
    if (size >= 0) count_call(&call, size, facts->ranks, is_async != Py_False);
    OWNED token = size >= 0 ? begin(&call, is_async) : NULL;
    if (!may_go_on(&call)) return NULL;
    if (token == NULL) return PyObject_Vectorcall(call.method->wrapper, args, count, NULL);
    return launch(&call, token, known, is_async != Py_False);
}

static PyMethodDef definition = {
    "collective", (PyCFunction)(void *)call_collective, METH_FASTCALL | METH_KEYWORDS, NULL};

/* `Method.__get__`. Only torch's own functions get the extension, and only on a group that isn't of a subclass.
 *
 * They wait for a synchronous call's Work at once. And since C has no Python frame, it is their frame that shows a wait
 * in a stack sample.
 */
PyObject *bind_collective(PyObject *self, PyObject *group, PyObject *owner)
{
    Method *method = (Method *)self;
    if (group == NULL || (PyObject *)Py_TYPE(group) != method->owner || PyEval_GetGlobals() != method->waiting_callers)
        return CALL_METHOD(__get__, method->disguised, group ? group : Py_None, owner ? owner : Py_None);
    if (method->function == Py_None) {
        PyObject *function = PyCFunction_New(&definition, self);
        if (function == NULL) return NULL;
        Py_SETREF(method->function, function);
    }
    return PyMethod_New(method->function, group);
}
