/* As `plain_members.in_python`, but the files' bytes are copied without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <string.h>

enum { BLOCK = 512, NAME_BYTES = 100, SIZE = 124, CHECKSUM = 148, KIND = 156, PREFIX = 345 };
/* A smaller file is copied at once, since the GIL may take long to win back. */
enum { LEAST_PUT_OFF = 4096, MOST_PUT_OFF = 1024 };

typedef struct {
    char *to;
    const char *from;
    size_t size;
} Copy;

/* -1 unless all are digits, after any spaces. */
static long long octal(const char *digits, int count)
{
    long long number = 0;
    while (count > 1 && *digits == ' ')
        digits++, count--;
    for (; count; digits++, count--) {
        if (*digits < '0' || *digits > '7')
            return -1;
        number = 8 * number + *digits - '0';
    }
    return number;
}

/* -1 unless the header is sound and of the usual form. */
static long long size_in(const char *header)
{
    int sum = 8 * ' ';
    for (int n = 0; n < BLOCK; n++)
        sum += (unsigned char)header[n];
    for (int n = CHECKSUM; n < KIND; n++)
        sum -= (unsigned char)header[n];
    bool is_usual = sum == octal(header + CHECKSUM, 6) && !header[SIZE + 11] && !header[PREFIX];
    return is_usual ? octal(header + SIZE, 11) : -1;
}

static bool is_only_a_time(const char *record, long long size)
{
    if (size < 11 || size > 99 || record[0] != '0' + size / 10 || record[1] != '0' + size % 10)
        return false;
    return !memcmp(record + 2, " mtime=", 7) && record[size - 1] == '\n' &&
           strspn(record + 9, "0123456789.") == (size_t)size - 10;
}

/* NULL, and no error, for a name that is not plain. */
static PyObject *name_in(const char *header)
{
    size_t length = strnlen(header, NAME_BYTES);
    if (!length || header[length - 1] == '/')
        return NULL;
    PyObject *name = PyUnicode_DecodeUTF8(header, (Py_ssize_t)length, NULL);
    if (!name && PyErr_ExceptionMatches(PyExc_UnicodeDecodeError))
        PyErr_Clear();
    return name;
}

static PyObject *plain_members(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *bytes, *most;
    long long at, base, left = 0;
    if (!PyArg_ParseTuple(arguments, "SLLO!", &bytes, &at, &base, &PyLong_Type, &most))
        return NULL;
    int is_huge, count = 0;
    long long largest = PyLong_AsLongLongAndOverflow(most, &is_huge);
    long long start = at, last = PyBytes_Size(bytes);
    const char *buffer = PyBytes_AsString(bytes);
    Copy copies[MOST_PUT_OFF];
    PyObject *members = PyList_New(0);
    while (members && !left && 0 <= at && at <= last - BLOCK) {
        const char *header = buffer + at, *data = header + BLOCK;
        long long size = size_in(header), end = at + BLOCK + ((size + BLOCK - 1) & -BLOCK);
        if (header[KIND] == 'x' && end <= last && is_only_a_time(data, size)) {
            at = end;
            continue;
        }
        bool is_plain = header[KIND] == '0' && size >= 0 && (is_huge || size <= largest);
        PyObject *name = is_plain ? name_in(header) : NULL, *payload;
        if (!name)
            break;
        if (end > last) {
            payload = Py_NewRef(Py_None), left = size, end = at + BLOCK;
        } else if (size < LEAST_PUT_OFF || count == MOST_PUT_OFF) {
            payload = PyBytes_FromStringAndSize(data, size);
        } else if ((payload = PyBytes_FromStringAndSize(NULL, size))) {
            copies[count++] = (Copy){PyBytes_AsString(payload), data, (size_t)size};
        }
        PyObject *member = Py_BuildValue("NLNO", name, base + start, payload, Py_None);
        if (!member || PyList_Append(members, member))
            Py_CLEAR(members);
        Py_XDECREF(member);
        start = at = end;
    }
    if (PyErr_Occurred()) {
        Py_XDECREF(members);
        return NULL;
    }
    if (count) {
        Py_BEGIN_ALLOW_THREADS
        for (int n = 0; n < count; n++)
            memcpy(copies[n].to, copies[n].from, copies[n].size);
        Py_END_ALLOW_THREADS
    }
    return Py_BuildValue("NLL", members, start, left);
}

static PyMethodDef methods[] = {{"plain_members", plain_members, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_plain_members",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__plain_members(void) { return PyModule_Create(&definition); }
