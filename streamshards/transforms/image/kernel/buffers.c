#include <stdlib.h>

#include "kernel.h"

void *reserve(Buffer *buffer, size_t size)
{
    if (size > buffer->size) {
        free(buffer->bytes);
        /* libjpeg-turbo's vector code wants its rows aligned. */
        if (posix_memalign(&buffer->bytes, 64, size))
            buffer->bytes = NULL;
        buffer->size = buffer->bytes ? size : 0;
    }
    return buffer->bytes;
}

void release(Workspace *workspace)
{
    for (int n = 0; n < 3; n++) {
        free(workspace->filters[n].bytes);
        free(workspace->planes[n].bytes);
    }
    free(workspace->strips.bytes);
    free(workspace->scan.bytes);
}
