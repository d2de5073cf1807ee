/* What happens at each point of a routine step. routine.py says what that is, and calls these.
 *
 * Each function takes the `Routine` first. One that returns False has changed nothing, and the hooks must see the call.
 */

#include "helpers.h"

/* The objects that these functions work on. */
typedef struct {
    Routine *routine;
    Context *context;
    Timeline *timeline;
    Clock *clock;
    Batches *batches;
    PyObject *device;
} Step;

/* The clock. */

/* `Clock.move` */
static void move(Step *step, Int source, Int target)
{
    double *moved = cell(step->clock->seconds, source);
    *cell(step->clock->seconds, target) += *moved;
    *moved = 0;
    if (step->device == Py_None) return;
    OWNED from = PyLong_FromSsize_t(source);
    OWNED to = PyLong_FromSsize_t(target);
    discard(CALL_METHOD(move, step->device, from, to));
}

/* `Clock.switch` */
static void switch_to(Step *step, Int bucket, Int shown)
{
    Clock *clock = step->clock;
    double now = read_time(clock);
    if (step->device != Py_None) {
        OWNED ending = PyLong_FromSsize_t(clock->bucket);
        OWNED time = PyFloat_FromDouble(now);
        discard(CALL_METHOD(mark, step->device, ending, time));
    }
    if (PyErr_Occurred()) return;
    *live(clock, constants.PHASE) = (double)shown;
    *live(clock, constants.MARK_AT) = now;
    *cell(clock->seconds, clock->bucket) += now - clock->at;
    clock->at = now;
    clock->bucket = bucket;
    clock->shown = shown;
}

/* `Clock.publish` */
static void publish(Step *step)
{
    Clock *clock = step->clock;
    PyObject *rates = step->timeline->rates;
    Int number = step->timeline->steps, rate_count = length(rates);
    bool is_plain = step->device == Py_None && rate_count <= constants.MAX_RATES;
    for (Int index = 0; is_plain && index < rate_count; index++) is_plain = PyFloat_CheckExact(item(rates, index));
    if (!is_plain) {
        OWNED steps = PyLong_FromSsize_t(number);
        discard(CALL_METHOD(publish, clock, steps, rates));
        return;
    }
    Int at = constants.RING_AT + number % constants.RING_RECORDS * constants.RECORD_DOUBLES;
    Int measurements = constants.COLUMN_PHASES - constants.COLUMN_MEASURED;
    Int phases = constants.COLUMN_HOST_BOUND - constants.COLUMN_PHASES;
    double *record = doubles(live_view(clock), at, constants.RECORD_DOUBLES), total = 0;
    double *counts = doubles(clock->counts, 0, measurements), *seconds = doubles(clock->seconds, 0, phases);
    if (PyErr_Occurred()) return;
    *live(clock, constants.STEP_AT) = clock->at;
    *live(clock, constants.STEPS) = (double)number;
    for (Int index = 0; index < measurements; index++) record[constants.COLUMN_MEASURED + index] = counts[index];
    for (Int index = 0; index < phases; index++) total += record[constants.COLUMN_PHASES + index] = seconds[index];
    for (Int column = constants.COLUMN_HOST_BOUND; column < constants.COLUMN_SIZE; column++) record[column] = 0;
    record[constants.COLUMN_STEP] = record[constants.COLUMN_TIMED_STEPS] = (double)number;
    record[constants.COLUMN_SECONDS] = total;
    record[constants.COLUMN_SIZE] = (double)rate_count;
    for (Int index = 0; index < rate_count; index++)
        record[constants.COLUMN_SIZE + 1 + index] = PyFloat_AS_DOUBLE(item(rates, index));
    __atomic_thread_fence(__ATOMIC_RELEASE); /* The agent must not see the step before its record. */
    *live(clock, constants.PUBLISHED) = (double)number;
}

static bool is_routine_in(Step *step, Int bucket)
{
    return step->timeline->is_routine && step->clock->bucket == bucket;
}

static bool is_capturing(Step *step)
{
    return step->device != Py_None && holds(CALL_METHOD(is_capturing, objects.cuda));
}

static bool is_tensor(PyObject *value) { return (PyObject *)Py_TYPE(value) == objects.Tensor; }

/* The loader. */

/* begin_fetch(routine, iterator) */
static bool begin_fetch(Step *step, PyObject *const *args)
{
    if (!is_routine_in(step, constants.GAP) || !is_training_thread(step->timeline)) return false;
    OWNED sampler = attribute(args[0], names._index_sampler);
    if ((Int)sampler != step->routine->_source || !holds(call(objects.is_grad_enabled))) return false;
    OWNED tasks = optional_attribute(args[0], names._tasks_outstanding);
    if (tasks != NULL && !is_true(tasks)) return false; /* Advice needs the time that workers take to end. */
    step->timeline->passes++;
    switch_to(step, constants.FETCH, constants.DATA);
    move(step, constants.GAP, constants.OTHER);
    if (step->device != Py_None) discard(CALL_METHOD(read, step->device));
    return true;
}

/* end_fetch(routine, batch): only for a list or a tuple that begins with a tensor like the last batch's. */
static bool end_fetch(Step *step, PyObject *const *args)
{
    Routine *routine = step->routine;
    if (!step->timeline->is_routine || length(args[0]) != routine->_batch_length) return false;
    OWNED first = Py_NewRef(item(args[0], 0));
    OWNED shape = is_tensor(first) ? tensor_attribute(first, names.shape) : NULL;
    OWNED dtype = shape ? attribute(first, names.dtype) : NULL;
    if (dtype != routine->_batch_dtype || !PyTuple_Check(shape) || Py_SIZE(shape) != length(routine->_batch_shape))
        return false;
    for (Int index = 0; index < Py_SIZE(shape); index++) {
        PyObject *now = PyTuple_GET_ITEM(shape, index), *before = item(routine->_batch_shape, index);
        if (now != before && (!PyLong_CheckExact(now) || as_int(now) != as_int(before))) return false;
    }
    assign(&step->batches->source, step->batches->last_claimed);
    assign(&step->batches->size, routine->_batch_size);
    switch_to(step, constants.WORK, constants.FORWARD);
    return true;
}

/* DDP. */

/* begin_forward(routine, args, kwargs), with the arguments of DDP's `_pre_forward`. The first is the model. */
static bool begin_forward(Step *step, PyObject *const *args)
{
    if (!is_routine_in(step, constants.WORK) || step->routine->_model == Py_None) return false;
    OWNED model = call(step->routine->_model);
    if (model != item(args[0], 0) || !holds(call(objects.is_grad_enabled))) return false;
    double now = read_time(step->clock);
    bool syncs = holds(attribute(model, names.require_backward_grad_sync));
    if (step->timeline->wants_input_size) discard(CALL_METHOD(_read_input, step->routine, args[0], args[1]));
    if (PyErr_Occurred()) return false;
    step->batches->preparing_seconds += now - step->clock->at;
    if (step->routine->_has_replicas) step->batches->will_sync = syncs;
    step->timeline->expects_gradients |= syncs;
    return true;
}

/* The backward pass. */

/* `Batches.claim` */
static void claim_batch(Step *step)
{
    Batches *batches = step->batches;
    PyObject *size = batches->size, *total = batches->step_size;
    Int sums[3] = {0};
    for (int index = 0; total != objects.NOTHING && index < 3; index++)
        sums[index] = as_int(item(total, index)) + as_int(item(size, index));
    OWNED sum = total == objects.NOTHING ? Py_NewRef(size) : Py_BuildValue("nnn", sums[0], sums[1], sums[2]);
    assign(&batches->step_size, sum);
    assign(&batches->source, Py_None);
    batches->backward_passes++;
    batches->synced_passes += batches->will_sync;
    batches->will_sync = false;
    move(step, constants.FETCH, constants.DATA);
    move(step, constants.WORK, constants.FORWARD);
}

/* Whether the loss is a finite number on the host. The checks have nothing to do for one. */
static bool is_finite(Step *step, PyObject *loss)
{
    if (step->device != Py_None || !holds(attribute(loss, names.is_cpu)) || holds(attribute(loss, names.ndim)))
        return false;
    OWNED value = CALL_METHOD(tolist, loss);
    return value != NULL && PyFloat_CheckExact(value) && isfinite(PyFloat_AS_DOUBLE(value));
}

/* begin_backward(routine, args, kwargs), with the arguments of the engine's `run_backward`.
 *
 * As `backward` gives them, the first is the roots and the third is whether to keep the graph.
 */
static bool begin_backward(Step *step, PyObject *const *args)
{
    Batches *batches = step->batches;
    if (!is_routine_in(step, constants.WORK) || !is_training_thread(step->timeline)) return false;
    if (batches->backward_passes >= batches->last_passes) return false; /* The checks must see skipped updates. */
    if (length(args[0]) != 5 || is_true(item(args[0], 2)) || !length(item(args[0], 0))) return false;
    OWNED loss = Py_NewRef(item(item(args[0], 0), 0));
    if (PyErr_Occurred() || !is_true(PyDict_GetItemWithError(args[1], names.accumulate_grad))) return false;
    if (!is_tensor(loss) || batches->size == Py_None || is_capturing(step)) return false;

    if (step->device != Py_None) discard(CALL_METHOD(follow_stream, step->device));
    switch_to(step, constants.BACKWARD, constants.BACKWARD);
    claim_batch(step);
    step->timeline->passed_backward = true;
    if (!is_finite(step, loss)) discard(CALL_METHOD(_check_loss, step->routine, loss));
    if (step->timeline->steps + 1 >= step->timeline->figures_at) discard(CALL_METHOD(on_loss, step->timeline, loss));
    OWNED node = step->routine->_waits ? attribute(loss, names.grad_fn) : NULL;
    if (node != NULL && node != Py_None) discard(CALL_METHOD(_register_hook_dict, node, step->routine->_carrier));
    step->routine->_in_backward = !PyErr_Occurred();
    return true;
}

/* begin_reduction(routine): the pass's own work is done, and DDP is about to wait for the other ranks. */
static bool begin_reduction(Step *step, PyObject *const *Py_UNUSED(args))
{
    if (step->clock->bucket != constants.BACKWARD) return false;
    if (!step->timeline->is_routine) {
        discard(CALL_METHOD(update_reducing_groups, step->context));
    } else if (step->timeline->expects_gradients) {
        OWNED group = call(step->routine->_group);
        OWNED owner = Py_NewRef(step->context->groups);
        Groups *groups = group != NULL && group != Py_None ? AS(Groups, owner) : NULL;
        OWNED known = groups ? known_group(groups, group) : NULL;
        if (groups != NULL) update_sequence(groups, step->clock, group, known);
    }
    switch_to(step, constants.WAIT, constants.BACKWARD);
    *live(step->clock, constants.OPERATION) = constants.REDUCTION;
    return true;
}

/* end_backward(routine) */
static bool end_backward(Step *step, PyObject *const *Py_UNUSED(args))
{
    Routine *routine = step->routine;
    routine->_in_backward = false;
    *live(step->clock, constants.OPERATION) = 0;
    if (!step->timeline->is_routine) {
        discard(CALL_METHOD(count_gradients, step->context->traffic));
        discard(CALL_METHOD(end_backward, step->timeline));
        return true;
    }
    if (step->timeline->expects_gradients) { /* `Traffic.count_gradients` */
        step->timeline->expects_gradients = false;
        *live(step->clock, constants.ALL_REDUCE_AT) += routine->_gradient_bytes;
        *cell(step->clock->counts, routine->_gradient_measurement) += routine->_gradient_bus_bytes;
    }
    switch_to(step, constants.GAP, constants.OTHER);
    return true;
}

/* The optimizer. */

/* begin_update(routine, optimizer, args, kwargs), with the arguments of `step`. They must hold no closure. */
static bool begin_update(Step *step, PyObject *const *args)
{
    Batches *batches = step->batches;
    step->routine->_is_stepping = false; /* So a nested call of `step`, as a subclass makes, clears it. */
    if (!is_routine_in(step, constants.GAP)) return false;
    if (!batches->backward_passes || batches->synced_passes != batches->usual_passes) return false;
    if (is_true(args[2]) || (length(args[1]) > 1 && item(args[1], 1) != Py_None)) return false;
    OWNED optimizer = call(step->routine->_optimizer);
    if (optimizer != args[0] || is_capturing(step)) return false;
    switch_to(step, constants.OPTIMIZER, constants.OPTIMIZER);
    move(step, constants.GAP, constants.OTHER);
    step->routine->_is_stepping = !PyErr_Occurred();
    return true;
}

/* `LearningRates.read`. Most updates have the same groups as the last, with floats for rates. */
static void read_rates(Step *step, PyObject *optimizer)
{
    Routine *routine = step->routine;
    OWNED groups = attribute(optimizer, names.param_groups);
    bool is_usual = length(groups) == routine->_group_count && (Int)item(groups, 0) == routine->_first_group;
    for (Int index = 0; is_usual && index < length(groups) && !PyErr_Occurred(); index++) {
        PyObject *group = item(groups, index), *rates = step->timeline->rates;
        PyObject *rate = PyDict_CheckExact(group) ? PyDict_GetItemWithError(group, names.lr) : NULL;
        is_usual = rate != NULL && PyFloat_CheckExact(rate);
        if (is_usual && rate != item(rates, routine->_first_rate + index) && !PyErr_Occurred())
            PyList_SetItem(rates, routine->_first_rate + index, Py_NewRef(rate));
    }
    if (!is_usual) discard(CALL_METHOD(_read_rates, routine, groups));
}

/* `Batches.settle` and `Timeline.add_size` */
static void settle_batches(Step *step)
{
    Batches *batches = step->batches;
    assign(&step->timeline->last_size, batches->step_size);
    if (step->timeline->stated == Py_None) {
        int measurements[] = {constants.SAMPLES, constants.TOKENS, constants.ELEMENTS};
        for (int index = 0; index < 3; index++)
            *cell(step->clock->counts, measurements[index]) += (double)as_int(item(batches->step_size, index));
    } else {
        discard(CALL_METHOD(add_size, step->timeline, batches->step_size));
    }
    assign(&batches->step_size, objects.NOTHING);
    batches->last_passes = batches->backward_passes;
    batches->backward_passes = batches->synced_passes = 0;
    batches->steps++;
}

/* end_update(routine, optimizer): ends the step. */
static bool end_update(Step *step, PyObject *const *args)
{
    Routine *routine = step->routine;
    Timeline *timeline = step->timeline;
    if (!routine->_is_stepping) return false;
    routine->_is_stepping = false;
    read_rates(step, args[0]);
    switch_to(step, constants.GAP, constants.OTHER);
    settle_batches(step);
    timeline->passes_at_update = timeline->passes;
    timeline->passed_backward = false;
    timeline->steps++;
    publish(step);
    if ((double)timeline->steps >= routine->_due_step || step->clock->at >= routine->_deadline)
        discard(CALL_METHOD(_follow_step, routine));
    return true;
}

/* The entry points. */

typedef bool Action(Step *step, PyObject *const *args);

__attribute__((noinline)) static PyObject *run(Action *action, PyObject *const *args, bool has_all, bool failed)
{
    Step step;
    if (!has_all) return PyErr_Format(PyExc_TypeError, "wrong number of arguments");
    if (!(step.routine = AS(Routine, args[0])) || !(step.context = AS(Context, step.routine->_context))) return NULL;
    OWNED timeline = Py_NewRef(step.context->timeline);
    if (!(step.timeline = AS(Timeline, timeline)) || !(step.clock = AS(Clock, step.timeline->clock))) return NULL;
    OWNED batches = Py_NewRef(step.timeline->batches);
    OWNED device = step.device = Py_NewRef(step.clock->device);
    if (!(step.batches = AS(Batches, batches))) return NULL;
    bool result = action(&step, args + 1);
    if (!PyErr_Occurred()) return Py_NewRef(result ? Py_True : Py_False);
    return fail(step.routine->_hook) ? PyBool_FromLong(failed) : NULL;
}

/* Each function, its arguments after the routine, and its result if it fails. A failed end must not be repeated. */
#define ENTRY_POINTS(X) \
    X(begin_fetch, 1, false) X(end_fetch, 1, true) X(begin_forward, 2, false) X(begin_backward, 2, false) \
    X(begin_reduction, 0, false) X(end_backward, 0, true) X(begin_update, 3, false) X(end_update, 1, true)

#define AS_FUNCTION(name, arguments, failed) \
    static PyObject *run_##name(PyObject *Py_UNUSED(module), PyObject *const *args, Int count) \
    { \
        return run(name, args, count == 1 + arguments, failed); \
    }
#define AS_DEFINITION(name, ...) {#name, (PyCFunction)(void *)run_##name, METH_FASTCALL, NULL},

ENTRY_POINTS(AS_FUNCTION)
PyMethodDef routine_functions[] = {ENTRY_POINTS(AS_DEFINITION){0}};
