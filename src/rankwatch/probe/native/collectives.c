/* The usual call of a process group's collective: by one of torch's functions, on one tensor, in the training flow.
 *
 * It does what the wrapper in hooks/collective_calls.py does, and leaves every other call to that wrapper.
 */

#include "helpers.h"

PyObject *known_group(Groups *groups, PyObject *group)
{
    OWNED key = PyLong_FromVoidPtr(group);
    return PyErr_Occurred() ? NULL : Py_XNewRef(PyDict_GetItemWithError(groups->known, key));
}

void update_sequence(Groups *groups, Clock *clock, PyObject *group, PyObject *known)
{
    KnownGroup *facts = known ? AS(KnownGroup, known) : NULL;
    if (facts == NULL || groups->has_news || facts->device != Py_None) {
        discard(CALL_METHOD(update, groups, group));
        return;
    }
    OWNED sequence = facts->position ? CALL_METHOD(_get_sequence_number_for_group, group) : NULL;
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
    PyObject *device, *args;
} Call;

/* The bytes of the one tensor that shows the call's size, or -1 if there is no such tensor. */
static Int bytes_of(Call *call)
{
    Int position = call->method->position;
    PyObject *tensors = position < length(call->args) ? item(call->args, position) : Py_None;
    OWNED tensor = Py_NewRef(length(tensors) == 1 ? item(tensors, 0) : tensors);
    OWNED bytes = tensor_attribute(tensor, names.nbytes);
    return bytes != NULL && PyLong_CheckExact(bytes) ? as_int(bytes) : -1;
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
static void count(Call *call, Int size, Int ranks, bool is_async)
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
        discard(CALL_METHOD(_see_exchange, call->calls, operation, call->args));
    } else if (method->operation == constants.ALL_REDUCE && size > call->calls->_checked_bytes) {
        OWNED bytes = PyLong_FromSsize_t(size);
        discard(CALL_METHOD(_check_all_reduce, call->calls, call->args, bytes));
    }
}

/* `Timeline.begin_call`, or `CollectiveCalls._begin` on a GPU. Returns the token for `end`. */
static PyObject *begin(Call *call, PyObject *is_async)
{
    if (call->device != Py_None) {
        OWNED operation = PyLong_FromSsize_t(call->method->operation);
        return CALL_METHOD(_begin, call->calls, call->device, operation, is_async);
    }
    PyObject *now = PyErr_Occurred() ? NULL : PyObject_CallNoArgs(call->clock->now);
    if (now != NULL) {
        *live(call->clock, constants.MARK_AT) = as_float(now);
        *live(call->clock, constants.OPERATION) = (double)call->method->operation;
    }
    return now;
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
    double now = read_time(clock), seconds = now - as_float(token);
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
    OWNED done = PyObject_CallOneArg(calls->_native_wait, work);
    return done ? Py_NewRef(objects.FINISHED_WORK) : NULL;
}

/* Make the call that `begin` has begun, and end it. Torch's own exception goes on to the caller. */
static PyObject *launch(Call *call, PyObject *token, PyObject *known, bool is_async)
{
    OWNED work = PyObject_Call(call->method->original, call->args, NULL);
    OWNED result = NULL;
    if (work != NULL) {
        call->calls->last_operation = call->method->operation;
        update_sequence(call->groups, call->clock, item(call->args, 0), known);
        OWNED noted = finish(call->calls->_hook, true, false);
        bool waits = !is_async && call->device == Py_None;
        if (noted != NULL) result = waits ? waited_for(call->calls, work) : Py_NewRef(work);
    }
    OWNED kind = NULL;
    OWNED error = NULL;
    OWNED traceback = NULL;
    if (result == NULL) PyErr_Fetch(&kind, &error, &traceback);
    end(call, token, is_async && work != NULL ? work : Py_None);
    OWNED ended = finish(call->calls->_hook, true, false);
    if (ended == NULL) return NULL;
    if (result == NULL) PyErr_Restore(Py_XNewRef(kind), Py_XNewRef(error), Py_XNewRef(traceback));
    return Py_XNewRef(result);
}

/* A profile replaces `Timeline.begin_call`, to show each wait. */
static bool is_usual(Call *call)
{
    return length(call->args) > 2 && call->context->profile_ranges == Py_None &&
           !*live(call->clock, constants.OPERATION) &&
           (is_training_thread(call->timeline) || holds(CALL_METHOD(is_training_flow, call->timeline)));
}

/* `Method.__call__` */
PyObject *call_collective(PyObject *self, PyObject *args, PyObject *kwargs)
{
    Call call = {.method = (Method *)self, .args = args};
    Hook *hook = NULL;
    if (!(call.calls = AS(Calls, call.method->calls)) || !(hook = AS(Hook, call.calls->_hook))) return NULL;
    if (!hook->on || (kwargs != NULL && PyDict_GET_SIZE(kwargs)))
        return PyObject_Call(call.method->wrapper, args, kwargs);
    if (!(call.context = AS(Context, call.calls->_context))) return NULL;
    OWNED timeline = Py_NewRef(call.context->timeline);
    OWNED groups = Py_NewRef(call.context->groups);
    if (!(call.timeline = AS(Timeline, timeline)) || !(call.groups = AS(Groups, groups))) return NULL;
    if (!(call.clock = AS(Clock, call.timeline->clock))) return NULL;
    OWNED device = call.device = Py_NewRef(call.clock->device);

    OWNED known = is_usual(&call) ? known_group(call.groups, item(args, 0)) : NULL;
    KnownGroup *facts = known ? AS(KnownGroup, known) : NULL;
    OWNED is_async = facts ? optional_attribute(item(args, length(args) - 1), names.asyncOp) : NULL;
    Int size = is_async ? bytes_of(&call) : -1;
    if (size >= 0) count(&call, size, facts->ranks, is_async != Py_False);
    OWNED token = size >= 0 ? begin(&call, is_async) : NULL;
    OWNED began = finish(call.calls->_hook, true, false);
    if (began == NULL) return NULL;
    return token ? launch(&call, token, known, is_async != Py_False) : PyObject_Call(call.method->wrapper, args, NULL);
}

/* `Method.__get__`. Only torch's own functions get the extension, and only on a group that isn't of a subclass.
 *
 * They wait for a synchronous call's Work at once. And since C has no Python frame, it is their frame that shows a wait
 * in a stack sample.
 */
PyObject *bind_collective(PyObject *self, PyObject *group, PyObject *owner)
{
    Method *method = (Method *)self;
    if (group != NULL && (PyObject *)Py_TYPE(group) == method->owner && PyEval_GetGlobals() == method->waiting_callers)
        return PyMethod_New(self, group);
    return CALL_METHOD(__get__, method->disguised, group ? group : Py_None, owner ? owner : Py_None);
}
