/* Makes a Python base class of each struct in fields.h. Its objects begin with None in every field for an object. */

#include "fields.h"

#include <structmember.h>

#define CODE(value) \
    _Generic(value, bool: T_BOOL, Int: T_PYSSIZET, unsigned long: T_ULONG, double: T_DOUBLE, PyObject *: T_OBJECT_EX)
#define F(owner, name) {#name, CODE(((owner *)0)->name), offsetof(owner, name), 0, NULL},

static PyMemberDef Context_fields[] = {
    F(Context, timeline) F(Context, groups) F(Context, traffic) F(Context, profile_ranges) {0}};
static PyMemberDef Hook_fields[] = {F(Hook, on) {0}};
static PyMemberDef Slot_fields[] = {F(Slot, live) {0}};
static PyMemberDef Clock_fields[] = {
    F(Clock, at) F(Clock, bucket) F(Clock, shown) F(Clock, seconds) F(Clock, counts) F(Clock, slot) F(Clock, device)
    F(Clock, now) {0}};
static PyMemberDef Timeline_fields[] = {
    F(Timeline, is_routine) F(Timeline, passed_backward) F(Timeline, expects_gradients) F(Timeline, steps)
    F(Timeline, passes) F(Timeline, passes_at_update) F(Timeline, thread) F(Timeline, clock) F(Timeline, batches)
    F(Timeline, rates) F(Timeline, stated) F(Timeline, last_size) F(Timeline, figures_at)
    F(Timeline, wants_input_size) {0}};
static PyMemberDef Batches_fields[] = {
    F(Batches, will_sync) F(Batches, steps) F(Batches, backward_passes) F(Batches, last_passes)
    F(Batches, synced_passes) F(Batches, usual_passes) F(Batches, preparing_seconds) F(Batches, source)
    F(Batches, last_claimed) F(Batches, size) F(Batches, step_size) {0}};
static PyMemberDef Groups_fields[] = {F(Groups, has_news) F(Groups, known) {0}};
static PyMemberDef KnownGroup_fields[] = {
    F(KnownGroup, ranks) F(KnownGroup, position) F(KnownGroup, read_sequence) {0}};
static PyMemberDef Calls_fields[] = {
    F(Calls, last_operation) F(Calls, _checked_bytes) F(Calls, _context) F(Calls, _hook) F(Calls, _native_wait)
    F(Calls, _work_type) {0}};
static PyMemberDef Method_fields[] = {
    F(Method, is_exchange) F(Method, is_one_share) F(Method, operation) F(Method, bytes_at) F(Method, position)
    F(Method, calls) F(Method, owner) F(Method, original) F(Method, wrapper) F(Method, disguised)
    F(Method, waiting_callers) F(Method, factors) F(Method, function) F(Method, options_type)
    F(Method, read_async) {0}};
static PyMemberDef Routine_fields[] = {
    F(Routine, _in_backward) F(Routine, _is_stepping) F(Routine, _waits) F(Routine, _has_replicas) F(Routine, _source)
    F(Routine, _batch_length) F(Routine, _first_group) F(Routine, _group_count) F(Routine, _first_rate)
    F(Routine, _gradient_measurement) F(Routine, _due_step) F(Routine, _deadline) F(Routine, _gradient_bytes)
    F(Routine, _gradient_bus_bytes) F(Routine, _context) F(Routine, _hook) F(Routine, _batch_shape)
    F(Routine, _batch_dtype) F(Routine, _batch_size) F(Routine, _model) F(Routine, _group) F(Routine, _optimizer)
    F(Routine, _carrier) {0}};

static void dealloc(PyObject *self);

static PyMemberDef *fields_of(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    while (type->tp_dealloc != dealloc) type = type->tp_base;
    return type->tp_members;
}

#define FOR_OBJECT_FIELDS(self) \
    for (PyMemberDef *field = fields_of(self); field->name != NULL; field++) \
        if (field->type == T_OBJECT_EX)
#define VALUE(self) (*(PyObject **)((char *)self + field->offset))

static PyObject *create(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs))
{
    PyObject *empty = PyTuple_New(0);
    PyObject *self = empty ? PyBaseObject_Type.tp_new(type, empty, NULL) : NULL; /* It prepares the `__dict__` too. */
    Py_XDECREF(empty);
    if (self == NULL) return NULL;
    FOR_OBJECT_FIELDS(self) VALUE(self) = Py_NewRef(Py_None);
    return self;
}

static int traverse(PyObject *self, visitproc visit, void *arg)
{
    FOR_OBJECT_FIELDS(self) Py_VISIT(VALUE(self));
    return 0;
}

static int clear(PyObject *self)
{
    FOR_OBJECT_FIELDS(self) Py_CLEAR(VALUE(self));
    return 0;
}

static void dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    clear(self);
    Py_TYPE(self)->tp_free(self);
}

#define AS_TYPE(name) \
    {PyVarObject_HEAD_INIT(NULL, 0).tp_name = "rankwatch.probe.native." #name "Fields", .tp_basicsize = sizeof(name), \
     .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, .tp_members = name##_fields, \
     .tp_new = create, .tp_traverse = traverse, .tp_clear = clear, .tp_dealloc = dealloc},
static PyTypeObject types[KINDS] = {STRUCTS(AS_TYPE)};

PyTypeObject *checked_classes[KINDS];

void *check_kind(int kind, PyObject *object)
{
    if (!PyObject_TypeCheck(object, &types[kind]))
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_TypeError, "expected a %s", types[kind].tp_name);
    Py_INCREF(Py_TYPE(object)); /* It is never released, so that no other class can get its address. */
    checked_classes[kind] = Py_TYPE(object);
    return object;
}

int add_field_types(PyObject *module)
{
    types[Method_KIND].tp_descr_get = bind_collective;
    for (int kind = 0; kind < KINDS; kind++)
        if (PyModule_AddType(module, &types[kind]) < 0) return -1;
    return 0;
}
