/* Random planes, and random JPEGs with random damage, through random plans. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

#ifdef __aarch64__
#define VECTORISED resample_neon
#else
#define VECTORISED (__builtin_cpu_supports("avx2") ? resample_avx2 : resample_plain)
#endif

static int between(int low, int high) { return low + rand() % (high - low + 1); }

static uint8_t *noise(size_t size)
{
    uint8_t *bytes = malloc(size);
    for (size_t n = 0; n < size; n++)
        bytes[n] = (uint8_t)(rand() % 3 ? rand() : -(rand() % 2));
    return bytes;
}

static Axis any_axis(int side)
{
    Axis axis = {.start = between(0, 1) * between(0, side - 1), .resized = between(1, 70)};
    axis.length = between(0, 1) ? side - axis.start : between(1, side - axis.start);
    axis.first = between(0, 1) * between(0, axis.resized - 1);
    axis.kept = between(1, axis.resized - axis.first);
    return axis;
}

/* The vector code must give the bytes that plain C gives. */
static int compare_resamplers(void)
{
    int height = between(1, 90), width = between(1, 90), halved = between(0, 1),
        turns = between(0, 1);
    Axis rows = any_axis(height), columns = any_axis(width);
    Workspace workspace = {0};
    Filter filters[3];
    Plane planes[3];
    int half_height = (height + halved) >> halved, half_width = (width + halved) >> halved;
    bool is_possible =
        make_filter(&filters[0], &workspace.filters[0], rows, 1, false, height, turns) &&
        make_filter(&filters[1], &workspace.filters[1], rows, 1, halved, half_height, turns) &&
        make_filter(&filters[2], &workspace.filters[2], columns, 1, false, width, turns);
    for (int n = 0; n < 3; n++) {
        int side = n ? half_width : width;
        size_t stride = (size_t)side + OVERREAD, size = stride * (n ? half_height : height);
        planes[n] = (Plane){noise(size), stride, 0, side, n && halved, &filters[!!n]};
        workspace.planes[n].bytes = planes[n].pixels;
    }
    size_t size = 3 * (size_t)rows.kept * columns.kept;
    uint8_t *plain = malloc(size), *fast = malloc(size);
    if (is_possible && (!resample_plain(planes, 3, &filters[2], turns, &workspace.strips, plain) ||
                        !VECTORISED(planes, 3, &filters[2], turns, &workspace.strips, fast) ||
                        memcmp(plain, fast, size)))
        abort();
    free(plain), free(fast), release(&workspace);
    return is_possible;
}

#ifdef WITHOUT_LIBJPEG
static int decode_something(void) { return 0; }
#else
#include <jpeglib.h>

static uint8_t *any_jpeg(int height, int width, unsigned long *size)
{
    struct jpeg_compress_struct jpeg;
    struct jpeg_error_mgr errors;
    uint8_t *data = NULL, *row = noise(3 * (size_t)width + height);
    jpeg.err = jpeg_std_error(&errors);
    jpeg_create_compress(&jpeg);
    jpeg_mem_dest(&jpeg, &data, size);
    jpeg.image_height = height, jpeg.image_width = width;
    jpeg.input_components = 3, jpeg.in_color_space = JCS_RGB;
    jpeg_set_defaults(&jpeg);
    if (!between(0, 5))
        jpeg_set_colorspace(&jpeg, JCS_GRAYSCALE);
    /* The last two are legal and rare: one plane finer than luma, and two unlike chroma planes. */
    static const int factors[][6] = {
        {2, 2, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1}, {2, 1, 1, 1, 1, 1},
        {1, 2, 1, 1, 1, 1}, {4, 1, 2, 1, 2, 1}, {1, 4, 1, 2, 1, 2},
        {4, 2, 1, 1, 1, 1}, {1, 1, 2, 2, 2, 2}, {2, 2, 2, 1, 1, 2},
    };
    const int *chosen = factors[between(0, 8)];
    for (int n = 0; n < jpeg.num_components; n++)
        jpeg.comp_info[n].h_samp_factor = chosen[2 * n],
        jpeg.comp_info[n].v_samp_factor = chosen[2 * n + 1];
    jpeg.restart_interval = between(0, 1) * between(0, 9);
    if (!between(0, 2))
        jpeg_simple_progression(&jpeg);
    jpeg_start_compress(&jpeg, TRUE);
    for (int n = 0; n < height; n++)
        jpeg_write_scanlines(&jpeg, &(JSAMPROW){row + n}, 1);
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    free(row);
    return data;
}

static int decode_something(void)
{
    int height = between(12, 120), width = between(12, 120), flips = rand();
    unsigned long size = 0;
    uint8_t *whole = any_jpeg(height, width, &size);
    size = between(0, 9) ? size : (unsigned long)between(1, (int)size);
    uint8_t *data = memcpy(malloc(size), whole, size); /* so that ASan knows its end */
    for (int left = between(0, 1) * between(1, 4); left; left--)
        data[(size_t)rand() % (between(0, 2) && size > 260 ? 260 : size)] ^= 1 << between(0, 7);
    Plan plan = {height,
                 width,
                 1 << between(0, 1) * between(0, 3),
                 between(0, 1),
                 any_axis(height),
                 any_axis(width),
                 flips & 1,
                 flips >> 1 & 1,
                 flips >> 2 & 1};
    uint8_t *out = malloc(3 * (size_t)plan.rows.kept * plan.columns.kept);
    Workspace workspace = {0};
    bool is_done = decode_picture(data, size, &plan, between(0, 3) ? VECTORISED : resample_plain,
                                  &workspace, out);
    free(whole), free(data), free(out), release(&workspace);
    return is_done;
}
#endif

int main(int count, char **arguments)
{
    int trials = atoi(arguments[1]), compared = 0, decoded = 0;
    srand(count > 2 ? (unsigned)atoi(arguments[2]) : 0);
    for (int n = 0; n < trials; n++)
        compared += compare_resamplers(), decoded += decode_something();
    printf("%d trials: %d resamplings agree, %d JPEGs decoded\n", trials, compared, decoded);
    return !compared;
}
