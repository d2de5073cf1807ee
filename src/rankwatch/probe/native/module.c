/* The module itself: it looks up what helpers.h lists, and passes exceptions to the hooks' guards. */

#include "helpers.h"

struct Objects objects;
struct Names names;
struct Constants constants;

void refuse(const char *what)
{
    if (!PyErr_Occurred()) PyErr_Format(PyExc_TypeError, "the probe's C extension met %s", what);
}

bool fail(PyObject *hook)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return false; /* Such as KeyboardInterrupt. */
    OWNED kind = NULL;
    OWNED error = NULL;
    OWNED traceback = NULL;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    if (traceback != NULL) PyException_SetTraceback(error, traceback);
    discard(CALL_METHOD(fail, hook, error));
    return !PyErr_Occurred();
}

static PyObject *resolved(PyObject *resolve, const char *path)
{
    return PyErr_Occurred() ? NULL : PyObject_CallFunction(resolve, "s", path);
}

static int resolved_int(PyObject *resolve, const char *path)
{
    OWNED value = resolved(resolve, path);
    return (int)as_int(value);
}

/* bind(resolve): look everything up with `pkgutil.resolve_name`. It must come before any other call. */
static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *resolve)
{
#define BIND_NAME(name) names.name = PyUnicode_InternFromString(#name);
#define BIND_OBJECT(name, path) objects.name = resolved(resolve, path);
#define BIND_CONSTANT(name, path) constants.name = resolved_int(resolve, path);
    NAMES(BIND_NAME)
    OBJECTS(BIND_OBJECT)
    CONSTANTS(BIND_CONSTANT)
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {{"bind", bind, METH_O, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void)
{
    OWNED module = PyModule_Create(&definition);
    if (module == NULL || add_field_types(module) < 0) return NULL;
    return PyModule_AddFunctions(module, routine_functions) < 0 ? NULL : Py_NewRef(module);
}
