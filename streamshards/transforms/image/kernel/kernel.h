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
    MOST_SIGMA = 64,
};

/* As `geometry.Axis`: `length` pixels from `start` become `resized`, of which `kept` from `first`.
 */
typedef struct {
    int32_t start, length, resized, first, kept;
} Axis;

/* As `geometry.Orientation`. */
typedef struct {
    int32_t transpose, flip_rows, flip_columns;
} Turn;

/* One result of a picture. The axes are those of the picture as it is stored. */
typedef struct {
    Axis rows, columns;
    Turn turn;
} Cut;

/* As `native.packed_decoding` writes it. The picture's cuts follow it. */
typedef struct {
    int32_t height, width, shrink, drops_a_bit, stops_early;
    Cut cuts[];
} Plan;

/* As `native.packed_framing` writes it. */
typedef struct {
    double scale[2], ratio[2], flip;
    uint64_t salt;
    int32_t height, width;
} Framing;

/* As `view.Looks`. */
typedef struct {
    float order[4], amounts[4], is_grey, sigma, solarizes;
} Look;

/* Output `n` is the sum of `counts[n]` inputs from `starts[n]`, by the weights of row `n`. */
typedef struct {
    int outputs, stride;
    int low, high; /* the inputs that any output uses */
    int32_t *starts, *counts;
    int16_t *weights;
} Filter;

/* `pixels` has the rows from `top` to `bottom`. OVERREAD bytes may be read past each row. */
typedef struct {
    uint8_t *pixels;
    size_t stride;
    int top, bottom, width;
    bool is_narrow; /* it has one value for two pixels of a row */
    const Filter *rows;
} Plane;

/* Memory that is kept from one picture to the next. */
typedef struct {
    void *bytes;
    size_t size;
} Buffer;

typedef struct {
    Buffer filters[3], planes[3], strips, scan;
    bool is_plain; /* libjpeg reads all entropy data itself, for a comparison */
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

/* Writes each of `count` cuts at its place in `out`. False if anything is unusual or wrong, which
 * the caller then leaves to the libraries. */
bool decode_picture(const uint8_t *data, size_t size, const Plan *plan, int count,
                    Resampler *resample, Workspace *workspace, uint8_t *out, const int64_t *places);

/* Once libjpeg has started on a scan, reads its data in libjpeg's place if it is of the usual kind.
 */
struct jpeg_decompress_struct;
void use_own_huffman(struct jpeg_decompress_struct *jpeg, Buffer *buffer);

/* For a picture as it is stored, which `turn` makes upright. */
Cut draw_cut(int32_t height, int32_t width, Turn turn, const Framing *framing, uint64_t seed);

/* Changes 3 x H x W bytes in place. False if memory ran out. */
typedef bool Retoucher(uint8_t *pixels, int height, int width, const Look *look, Buffer *buffer);
Retoucher retouch_plain, retouch_avx2;

#endif
