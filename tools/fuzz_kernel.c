/* Random planes, and random JPEGs with random damage, through random plans and looks. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

#ifdef __aarch64__
#define VECTORISED resample_neon
#define VECTORISED_RETOUCH retouch_plain
#else
#define VECTORISED (__builtin_cpu_supports("avx2") ? resample_avx2 : resample_plain)
#define VECTORISED_RETOUCH (__builtin_cpu_supports("avx2") ? retouch_avx2 : retouch_plain)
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
        planes[n] = (Plane){noise(size), stride, 0, 0, side, n && halved, &filters[!!n]};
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

/* Mostly from 0 to `most`, and at times a number that no caller should give. */
static float any_amount(float most)
{
    static const float odd[] = {0, 1, -1, 1e-30f, 1e30f, INFINITY, NAN, 9};
    return between(0, 9) ? most * (float)between(0, 1000) / 1000 : odd[between(0, 7)];
}

static void compare_retouchers(void)
{
    int height = between(1, 40), width = between(1, 1 << between(0, 8));
    size_t size = 3 * (size_t)height * width;
    Look look = {.is_grey = !between(0, 4), .sigma = any_amount(4), .solarizes = between(0, 1)};
    look.sigma = between(0, 499) ? look.sigma : MOST_SIGMA; /* which is slow */
    for (int n = 0; n < 4; n++)
        look.order[n] = between(0, 4), look.amounts[n] = any_amount(2) - (look.order[n] == 3);
    uint8_t *plain = noise(size), *fast = memcpy(malloc(size), plain, size);
    Buffer buffer = {0};
    if (!retouch_plain(plain, height, width, &look, &buffer) ||
        !VECTORISED_RETOUCH(fast, height, width, &look, &buffer) || memcmp(plain, fast, size))
        abort();
    free(plain), free(fast), free(buffer.bytes);
}

static bool is_inside(Axis axis, int side)
{
    return 0 <= axis.start && 0 < axis.length && axis.start + axis.length <= side;
}

/* Half are drawn by the kernel, whose cuts must lie inside the picture whatever the framing. */
static Cut any_cut(int height, int width)
{
    Turn turn = {between(0, 1), between(0, 1), between(0, 1)};
    if (between(0, 1))
        return (Cut){any_axis(height), any_axis(width), turn};
    Framing framing = {{any_amount(1), any_amount(2)},
                       {any_amount(1), any_amount(3)},
                       any_amount(1),
                       (uint64_t)rand(),
                       between(1, 70),
                       between(1, 70)};
    Cut cut = draw_cut(height, width, turn, &framing, (uint64_t)rand());
    if (!is_inside(cut.rows, height) || !is_inside(cut.columns, width))
        abort();
    return cut;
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
    jpeg_set_quality(&jpeg, between(1, 100), TRUE);
    jpeg.optimize_coding = between(0, 1);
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
    int height = between(12, 120), width = between(12, 120), count = between(0, 1) ? 1 : 3;
    unsigned long size = 0;
    uint8_t *whole = any_jpeg(height, width, &size);
    size = between(0, 9) ? size : (unsigned long)between(1, (int)size);
    uint8_t *data = memcpy(malloc(size), whole, size); /* so that ASan knows its end */
    for (int left = between(0, 1) * between(1, 4); left; left--)
        data[(size_t)rand() % (between(0, 2) && size > 260 ? 260 : size)] ^= 1 << between(0, 7);
    Plan *plan = malloc(sizeof(Plan) + count * sizeof(Cut));
    *plan = (Plan){height, width, 1 << between(0, 1) * between(0, 3), between(0, 1), 0};
    int64_t places[4] = {0};
    for (int n = 0; n < count; n++) {
        Cut cut = plan->cuts[n] = any_cut(height, width);
        places[n + 1] = places[n] + 3 * cut.rows.kept * cut.columns.kept;
    }
    uint8_t *out = malloc(places[count]), *early = malloc(places[count]);
    Workspace workspace = {0};
    Resampler *resample = between(0, 3) ? VECTORISED : resample_plain;
    bool is_done = decode_picture(data, size, plan, count, resample, &workspace, out, places);
    /* What our reader of entropy data accepts, libjpeg's must read alike. Ours may decline
     * more, but never a sound picture. */
    workspace.is_plain = true;
    bool is_done_plainly =
        decode_picture(data, size, plan, count, resample, &workspace, early, places);
    if (is_done ? !is_done_plainly || memcmp(out, early, places[count])
                : is_done_plainly && !memcmp(data, whole, size))
        abort();
    workspace.is_plain = false;
    plan->stops_early = true;
    bool is_done_early =
        decode_picture(data, size, plan, count, resample, &workspace, early, places);
    /* Stopping below the crop must not change a sound picture. */
    if (is_done && !memcmp(data, whole, size) &&
        (!is_done_early || memcmp(out, early, places[count])))
        abort();
    free(whole), free(data), free(plan), free(out), free(early), release(&workspace);
    return is_done;
}
#endif

int main(int count, char **arguments)
{
    int trials = atoi(arguments[1]), compared = 0, decoded = 0;
    srand(count > 2 ? (unsigned)atoi(arguments[2]) : 0);
    for (int n = 0; n < trials; n++)
        compared += compare_resamplers(), compare_retouchers(), decoded += decode_something();
    printf("%d trials: %d resamplings agree, %d JPEGs decoded\n", trials, compared, decoded);
    return !compared;
}
