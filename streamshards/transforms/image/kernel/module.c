/* The kernel as a Python module. It checks each plan, and then lets go of the GIL for a chunk. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { LONGEST_SIDE = 1 << 24 };

/* The arguments of `decode`, copied and checked. */
typedef struct {
    Py_ssize_t pictures, cuts, plan_size;
    char **payloads, *plans, *is_done;
    Py_ssize_t *sizes;
    int64_t *places;
} Batch;

static Resampler *fastest = resample_plain;
static Retoucher *fastest_retoucher = retouch_plain;

static bool refuse(const char *why)
{
    PyErr_SetString(PyExc_ValueError, why);
    return false;
}

static bool is_sound_axis(Axis axis, int32_t side)
{
    return 0 < side && side <= LONGEST_SIDE && 0 <= axis.start && 0 < axis.length &&
           axis.length <= side - axis.start && 0 < axis.resized && 0 <= axis.first &&
           0 < axis.kept && axis.kept <= axis.resized - axis.first && axis.kept <= LONGEST_SIDE;
}

static bool is_sound(const Plan *plan, const Cut *cut, int64_t place, int64_t end)
{
    int32_t shrink = plan->shrink;
    return (shrink == 1 || shrink == 2 || shrink == 4 || shrink == 8) &&
           is_sound_axis(cut->rows, plan->height) && is_sound_axis(cut->columns, plan->width) &&
           0 <= place && place <= end - 3 * (int64_t)cut->rows.kept * cut->columns.kept;
}

/* Without `places`, the results lie one after the other. */
static bool take_batch(Batch *batch, PyObject *payloads, const Py_buffer *plans,
                       const Py_buffer *places, Py_ssize_t bytes)
{
    Py_ssize_t count = batch->pictures = PyTuple_Size(payloads);
    batch->plan_size = count ? plans->len / count : 0;
    batch->cuts = (batch->plan_size - (Py_ssize_t)sizeof(Plan)) / (Py_ssize_t)sizeof(Cut);
    Py_ssize_t results = count * batch->cuts;
    if (batch->cuts < 1 || batch->cuts > LONGEST_SIDE ||
        plans->len != count * (Py_ssize_t)sizeof(Plan) + results * (Py_ssize_t)sizeof(Cut) ||
        (places->buf && places->len != results * (Py_ssize_t)sizeof(int64_t)))
        return refuse("each picture needs one plan, and each cut one place");
    size_t each = sizeof(char *) + sizeof(Py_ssize_t) + (size_t)batch->plan_size + 1;
    batch->places = PyMem_Malloc((size_t)results * sizeof(int64_t) + (size_t)count * each);
    if (!batch->places)
        return PyErr_NoMemory();
    batch->payloads = (char **)(batch->places + results);
    batch->sizes = (Py_ssize_t *)(batch->payloads + count);
    batch->plans = memcpy(batch->sizes + count, plans->buf, (size_t)plans->len);
    batch->is_done = batch->plans + plans->len;
    if (places->buf)
        memcpy(batch->places, places->buf, (size_t)places->len);
    for (Py_ssize_t n = 0; n < results; n++) {
        const Plan *plan = (Plan *)(batch->plans + n / batch->cuts * batch->plan_size);
        batch->places[n] = places->buf ? batch->places[n] : bytes / results * n;
        int64_t end = places->buf ? bytes : bytes / results * (n + 1);
        if (!is_sound(plan, &plan->cuts[n % batch->cuts], batch->places[n], end))
            return refuse("a plan does not fit its picture or the output");
    }
    for (Py_ssize_t n = 0; n < count; n++)
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(payloads, n), &batch->payloads[n],
                                    &batch->sizes[n]))
            return false;
    return true;
}

/* Returns a byte for each picture, which is 1 if it was decoded. */
static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *payloads, *result = NULL;
    Py_buffer plans, out, places = {0};
    int is_plain = 0;
    if (!PyArg_ParseTuple(arguments, "O!y*w*|pz*", &PyTuple_Type, &payloads, &plans, &out,
                          &is_plain, &places))
        return NULL;
    Batch batch = {0};
    if (take_batch(&batch, payloads, &plans, &places, out.len)) {
        Workspace workspace = {.is_plain = is_plain};
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t n = 0; n < batch.pictures; n++)
            batch.is_done[n] = decode_picture((uint8_t *)batch.payloads[n], (size_t)batch.sizes[n],
                                              (Plan *)(batch.plans + n * batch.plan_size),
                                              (int)batch.cuts, is_plain ? resample_plain : fastest,
                                              &workspace, out.buf, batch.places + n * batch.cuts);
        release(&workspace);
        Py_END_ALLOW_THREADS
        result = PyBytes_FromStringAndSize(batch.is_done, batch.pictures);
    }
    PyMem_Free(batch.places);
    PyBuffer_Release(&plans);
    PyBuffer_Release(&out);
    PyBuffer_Release(&places);
    return result;
}

/* Returns a cut for each framing, the least that any is shrunk, and the shortest side of any. */
static PyObject *draw(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int height, width, shortest = LONGEST_SIDE;
    unsigned long long seed;
    Turn turn;
    const char *framings;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "ii(ppp)y#K", &height, &width, &turn.transpose,
                          &turn.flip_rows, &turn.flip_columns, &framings, &size, &seed))
        return NULL;
    if (height < 1 || height > LONGEST_SIDE || width < 1 || width > LONGEST_SIDE)
        return refuse("the picture has no size that the kernel takes"), NULL;
    size_t count = (size_t)size / sizeof(Framing);
    PyObject *cuts = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * sizeof(Cut)));
    double spare = LONGEST_SIDE;
    for (size_t n = 0; cuts && n < count; n++) {
        Framing framing;
        memcpy(&framing, framings + n * sizeof framing, sizeof framing);
        Cut cut = draw_cut(height, width, turn, &framing, seed);
        memcpy(PyBytes_AsString(cuts) + n * sizeof cut, &cut, sizeof cut);
        for (int side = 0; side < 2; side++) {
            Axis axis = side ? cut.columns : cut.rows;
            spare = fmin(spare, (double)axis.length / axis.resized);
            shortest = axis.length < shortest ? axis.length : shortest;
        }
    }
    return Py_BuildValue("Ndi", cuts, spare, shortest);
}

/* Takes pictures of 3 x `height` x `width` bytes, and a look for each. */
static PyObject *retouch(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer pixels, looks;
    int height, width, is_plain = 0;
    if (!PyArg_ParseTuple(arguments, "w*iiy*|p", &pixels, &height, &width, &looks, &is_plain))
        return NULL;
    Py_ssize_t count = looks.len / (Py_ssize_t)sizeof(Look);
    bool is_done = 0 < height && height <= LONGEST_SIDE && 0 < width && width <= LONGEST_SIDE &&
                   count && pixels.len / count == 3 * (int64_t)height * width;
    if (is_done) {
        Retoucher *retouch_one = is_plain ? retouch_plain : fastest_retoucher;
        Buffer buffer = {0};
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t n = 0; is_done && n < count; n++) {
            Look look;
            memcpy(&look, (char *)looks.buf + (size_t)n * sizeof look, sizeof look);
            uint8_t *first = (uint8_t *)pixels.buf + n * (pixels.len / count);
            is_done = retouch_one(first, height, width, &look, &buffer);
        }
        free(buffer.bytes);
        Py_END_ALLOW_THREADS
        if (!is_done)
            PyErr_NoMemory();
    } else {
        refuse("each picture needs one look");
    }
    PyBuffer_Release(&pixels);
    PyBuffer_Release(&looks);
    return is_done ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"decode", decode, METH_VARARGS, NULL},
    {"draw", draw, METH_VARARGS, NULL},
    {"retouch", retouch, METH_VARARGS, NULL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void)
{
    const char *instructions = "plain C";
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2"))
        fastest = resample_avx2, fastest_retoucher = retouch_avx2, instructions = "AVX2";
#elif defined(__aarch64__)
    fastest = resample_neon, instructions = "NEON";
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "INSTRUCTIONS", instructions))
        Py_CLEAR(module);
    return module;
}
