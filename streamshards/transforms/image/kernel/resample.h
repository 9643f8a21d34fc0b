/* Resizes the planes and converts their colour, LANES output rows at a time.
 *
 * A file that includes this has defined RESAMPLE, TARGET, Vector and the operations on it. All
 * such files give the same bytes. A strip is filtered down the rows and transposed, so that the
 * filter along the columns works on whole vectors too. Values have 6 bits after the point in the
 * first step, and 5 in the second.
 */
#include <string.h>

enum { AT_ONCE = OVERREAD / LANES, POINT = 5 };

static inline size_t rounded_up(int count, int unit)
{
    return (size_t)((count + unit - 1) / unit * unit);
}

static inline size_t strip_width(const Plane *plane)
{
    return rounded_up(plane->columns->high - plane->columns->low, OVERREAD);
}

TARGET static void filter_rows(const Plane *plane, int output, size_t width, int16_t *out)
{
    const Filter *filter = plane->rows;
    const int16_t *weights = filter->weights + (size_t)output * (size_t)filter->stride;
    const uint8_t *first = plane->pixels + plane->columns->low +
                           (size_t)(filter->starts[output] - plane->top) * plane->stride;
    size_t stride = plane->stride;
    for (size_t x = 0, count = (size_t)filter->counts[output]; x < width; x += OVERREAD) {
        Vector sums[AT_ONCE] = {splat(0), splat(0), splat(0), splat(0)};
        for (size_t tap = 0; tap < count; tap++) {
            const uint8_t *row = first + tap * stride + x;
            Vector weight = splat(weights[tap]);
            for (int n = 0; n < AT_ONCE; n++)
                sums[n] = add(sums[n], multiply(widen(row + n * LANES), weight));
        }
        for (int n = 0; n < AT_ONCE; n++)
            store(out + x + n * LANES, sums[n]);
    }
}

/* Gives a vector for each source column, which holds the strip's rows. */
TARGET static void make_columns(const Plane *plane, int top, int rows, int16_t *strip, int16_t *out)
{
    size_t width = strip_width(plane);
    for (int row = 0; row < LANES; row++) {
        if (row < rows)
            filter_rows(plane, top + row, width, strip + (size_t)row * width);
        else
            memset(strip + (size_t)row * width, 0, width * sizeof(int16_t));
    }
    for (int x = 0; x < plane->columns->high - plane->columns->low; x += LANES)
        transpose(strip + x, width, out + x * LANES);
}

TARGET static inline Vector filter_columns(const Filter *filter, const int16_t *columns, int output)
{
    const int16_t *weights = filter->weights + (size_t)output * (size_t)filter->stride;
    Vector sum = splat(0);
    columns += (size_t)(filter->starts[output] - filter->low) * LANES;
    for (int tap = 0, count = filter->counts[output]; tap < count; tap++)
        sum = add(sum, multiply(load(columns + tap * LANES), splat(weights[tap])));
    return sum;
}

/* Both chroma planes have one filter, and sharing its loop saves much of the time. */
TARGET static inline void filter_chroma(const Filter *filter, int16_t *const *columns, int output,
                                        Vector *blue, Vector *red)
{
    const int16_t *weights = filter->weights + (size_t)output * (size_t)filter->stride;
    size_t at = (size_t)(filter->starts[output] - filter->low) * LANES;
    *blue = *red = splat(-(128 << POINT));
    for (int tap = 0, count = filter->counts[output]; tap < count; tap++, at += LANES) {
        Vector weight = splat(weights[tap]);
        *blue = add(*blue, multiply(load(columns[1] + at), weight));
        *red = add(*red, multiply(load(columns[2] + at), weight));
    }
}

#define FRACTION(value) splat((int16_t)((value) * 32768))

/* `tile` gets red, green and blue as whole numbers, a vector for each of `count` columns. */
TARGET static void make_tile(const Plane *planes, bool is_grey, int16_t *const *columns, int left,
                             int count, int16_t tile[3][LANES * LANES])
{
    Vector to_whole = splat(1 << (15 - POINT));
    for (int n = 0; n < count; n++) {
        Vector luma = filter_columns(planes[0].columns, columns[0], left + n);
        Vector blue = splat(0), red = splat(0);
        if (!is_grey)
            filter_chroma(planes[1].columns, columns, left + n, &blue, &red);
        Vector shifts[3] = {
            add(red, multiply(red, FRACTION(0.402))),
            add(multiply(blue, FRACTION(-0.344136)), multiply(red, FRACTION(-0.714136))),
            add(blue, multiply(blue, FRACTION(0.772))),
        };
        for (int channel = 0; channel < 3; channel++)
            store(tile[channel] + n * LANES, multiply(add(luma, shifts[channel]), to_whole));
    }
}

TARGET static inline void write_tile(const int16_t *tile, int lines, int length, uint8_t *out,
                                     size_t stride)
{
    for (int line = 0; line < lines; line++, out += stride) {
        uint8_t spare[LANES];
        narrow(length == LANES ? out : spare, load(tile + line * LANES));
        if (length < LANES)
            memcpy(out, spare, (size_t)length);
    }
}

TARGET bool RESAMPLE(const Plane *planes, int count, bool turns, Buffer *strips, uint8_t *out)
{
    int height = planes[0].rows->outputs, width = planes[0].columns->outputs;
    size_t size = 0, area = (size_t)height * (size_t)width;
    for (int index = 0; index < count; index++)
        size = LANES * strip_width(&planes[index]) > size ? LANES * strip_width(&planes[index]) : size;
    int16_t *strip = reserve(strips, 4 * size * sizeof(int16_t));
    if (!strip)
        return false;
    int16_t *columns[3] = {strip + size, strip + 2 * size, strip + 3 * size};
    _Alignas(32) int16_t tile[3][LANES * LANES] = {{0}}, upright[LANES * LANES];
    for (int top = 0; top < height; top += LANES) {
        int rows = height - top < LANES ? height - top : LANES;
        for (int index = 0; index < count; index++)
            make_columns(&planes[index], top, rows, strip, columns[index]);
        for (int left = 0; left < width; left += LANES) {
            int length = width - left < LANES ? width - left : LANES;
            make_tile(planes, count == 1, columns, left, length, tile);
            for (size_t channel = 0; channel < 3; channel++) {
                uint8_t *plane = out + channel * area;
                if (turns) {
                    plane += (size_t)left * (size_t)height + (size_t)top;
                    write_tile(tile[channel], length, rows, plane, (size_t)height);
                } else {
                    plane += (size_t)top * (size_t)width + (size_t)left;
                    transpose(tile[channel], LANES, upright);
                    write_tile(upright, rows, length, plane, (size_t)width);
                }
            }
        }
    }
    return true;
}
