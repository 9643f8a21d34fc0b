/* Preloaded into Python, adds up the processor time that its threads spend holding the GIL. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

static __thread double taken_at;
static double total; /* written only with the GIL held */

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

void *PyEval_SaveThread(void) {
    static void *(*release)(void);
    if (!release) release = dlsym(RTLD_NEXT, "PyEval_SaveThread");
    if (taken_at) total += thread_seconds() - taken_at;
    taken_at = 0;
    return release();
}

void PyEval_RestoreThread(void *state) {
    static void (*take)(void *);
    if (!take) take = dlsym(RTLD_NEXT, "PyEval_RestoreThread");
    take(state);
    taken_at = thread_seconds();
}

/* Called with the GIL held. */
double seconds_held(void) {
    double now = thread_seconds();
    if (taken_at) total += now - taken_at;
    taken_at = now;
    return total;
}
