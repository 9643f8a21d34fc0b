/* The kernel as a Python module. It checks each plan, and then lets go of the GIL for a chunk. */
#include <Python.h>

#include <string.h>

#include "kernel.h"

enum { LONGEST_SIDE = 1 << 24 };

typedef struct {
    char *data;
    Py_ssize_t size;
    Plan plan;
} Picture;

static Resampler *fastest = resample_plain;

static bool is_sound_axis(Axis axis, int32_t side)
{
    return 0 < side && side <= LONGEST_SIDE && 0 <= axis.start && 0 < axis.length &&
           axis.length <= side - axis.start && 0 < axis.resized && 0 <= axis.first &&
           0 < axis.kept && axis.kept <= axis.resized - axis.first && axis.kept <= LONGEST_SIDE;
}

static bool is_sound(const Plan *plan, Py_ssize_t bytes)
{
    int32_t shrink = plan->shrink;
    return (shrink == 1 || shrink == 2 || shrink == 4 || shrink == 8) &&
           is_sound_axis(plan->rows, plan->height) && is_sound_axis(plan->columns, plan->width) &&
           3 * (int64_t)plan->rows.kept * plan->columns.kept == bytes;
}

static bool take_pictures(PyObject *payloads, const char *plans, Py_ssize_t count, Py_ssize_t bytes,
                          Picture *pictures)
{
    for (Py_ssize_t n = 0; n < count; n++) {
        Picture *picture = &pictures[n];
        memcpy(&picture->plan, plans + (size_t)n * sizeof(Plan), sizeof(Plan));
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(payloads, n), &picture->data, &picture->size))
            return false;
        if (!is_sound(&picture->plan, bytes)) {
            PyErr_SetString(PyExc_ValueError, "a plan does not fit its picture or the output");
            return false;
        }
    }
    return true;
}

/* Returns a byte for each picture, which is 1 if it was decoded. */
static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *payloads, *result = NULL;
    Py_buffer plans, out;
    int is_plain = 0;
    if (!PyArg_ParseTuple(arguments, "O!y*w*|p", &PyTuple_Type, &payloads, &plans, &out, &is_plain))
        return NULL;
    Py_ssize_t count = PyTuple_Size(payloads), bytes = count ? out.len / count : 0;
    Picture *pictures = PyMem_Calloc((size_t)count + 1, sizeof(Picture) + 1);
    if (!pictures) {
        PyErr_NoMemory();
    } else if (plans.len != count * (Py_ssize_t)sizeof(Plan)) {
        PyErr_SetString(PyExc_ValueError, "each picture needs one plan");
    } else if (take_pictures(payloads, plans.buf, count, bytes, pictures)) {
        char *is_done = (char *)(pictures + count);
        Workspace workspace = {0};
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t n = 0; n < count; n++)
            is_done[n] = decode_picture((uint8_t *)pictures[n].data, (size_t)pictures[n].size,
                                        &pictures[n].plan, is_plain ? resample_plain : fastest,
                                        &workspace, (uint8_t *)out.buf + n * bytes);
        release(&workspace);
        Py_END_ALLOW_THREADS
        result = PyBytes_FromStringAndSize(is_done, count);
    }
    PyMem_Free(pictures);
    PyBuffer_Release(&plans);
    PyBuffer_Release(&out);
    return result;
}

static PyMethodDef methods[] = {{"decode", decode, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void)
{
    const char *instructions = "plain C";
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2"))
        fastest = resample_avx2, instructions = "AVX2";
#elif defined(__aarch64__)
    fastest = resample_neon, instructions = "NEON";
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "INSTRUCTIONS", instructions))
        Py_CLEAR(module);
    return module;
}
