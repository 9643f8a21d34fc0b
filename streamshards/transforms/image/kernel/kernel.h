/* From a JPEG's bytes to a cropped, resized RGB picture, without a full-size RGB one between. */
#ifndef STREAMSHARDS_KERNEL_H
#define STREAMSHARDS_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    LANES = 16,       /* 16-bit numbers in a vector */
    WEIGHT_BITS = 14, /* a filter's weights add up to 1 << WEIGHT_BITS */
    OVERREAD = 4 * LANES,
};

/* As `geometry.Axis`: `length` pixels from `start` become `resized`, of which `kept` from `first`.
 */
typedef struct {
    int32_t start, length, resized, first, kept;
} Axis;

/* As `native.packed_plan` writes it. The axes are those of the picture as it is stored. */
typedef struct {
    int32_t height, width, shrink, drops_a_bit;
    Axis rows, columns;
    int32_t transpose, flip_rows, flip_columns;
} Plan;

/* Output `n` is the sum of `counts[n]` inputs from `starts[n]`, by the weights of row `n`. */
typedef struct {
    int outputs, stride;
    int low, high; /* the inputs that any output uses */
    int32_t *starts, *counts;
    int16_t *weights;
} Filter;

/* `pixels` begins with row `top`. OVERREAD bytes may be read past the end of each row. */
typedef struct {
    uint8_t *pixels;
    size_t stride;
    int top, width;
    bool is_narrow; /* it has one value for two pixels of a row */
    const Filter *rows;
} Plane;

/* Memory that is kept from one picture to the next. */
typedef struct {
    void *bytes;
    size_t size;
} Buffer;

typedef struct {
    Buffer filters[3], planes[3], strips;
} Workspace;

/* Writes 3 x H x W bytes. False if memory ran out. With one plane the picture is grey. */
typedef bool Resampler(const Plane *planes, int count, const Filter *columns, bool transpose,
                       Buffer *strips, uint8_t *out);
Resampler resample_plain, resample_avx2, resample_neon;

void *reserve(Buffer *buffer, size_t size);
void release(Workspace *workspace);

/* `side` is the plane's length. It is `halved` if it has one value for two decoded pixels. */
bool make_filter(Filter *filter, Buffer *buffer, Axis axis, int shrink, bool halved, int side,
                 bool reversed);

/* False if anything is unusual or wrong, which the caller then leaves to the libraries. */
bool decode_picture(const uint8_t *data, size_t size, const Plan *plan, Resampler *resample,
                    Workspace *workspace, uint8_t *out);

#endif
