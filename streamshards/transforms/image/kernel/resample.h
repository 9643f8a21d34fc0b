/* Resizes the planes and converts their colour, LANES output rows at a time.
 *
 * A file that includes this has defined RESAMPLE, TARGET, Vector and the operations on it. All
 * such files give the same bytes. A strip is filtered down the rows and transposed, so that the
 * filter along the columns works on whole vectors too. Colour is converted between the two filters
 * and not after both, since clipping it only at the end strays 1.3 dB further from Pillow.
 */
#include <string.h>

/* Values have POINT bits after the point once the rows are filtered, and one fewer at the end. */
enum { AT_ONCE = OVERREAD / LANES, POINT = 6 };

/* The columns of a plane that are needed, as a vector for each, which holds the strip's rows. */
typedef struct {
    int low, high;
    int16_t *vectors;
} Columns;

static inline size_t padded(int count)
{
    return (size_t)((count + OVERREAD - 1) / OVERREAD * OVERREAD);
}

static inline Columns needed_of(const Plane *plane, const Filter *filter, int16_t *vectors)
{
    if (!plane->is_narrow)
        return (Columns){filter->low, filter->high, vectors};
    int high = filter->high / 2 + 1;
    return (Columns){(filter->low - 1) / 2, high < plane->width ? high : plane->width, vectors};
}

TARGET static void filter_rows(const Plane *plane, int output, int left, size_t width, int16_t *out)
{
    const Filter *filter = plane->rows;
    const int16_t *weights = filter->weights + (size_t)output * (size_t)filter->stride;
    const uint8_t *first =
        plane->pixels + left + (size_t)(filter->starts[output] - plane->top) * plane->stride;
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

TARGET static void make_columns(const Plane *plane, int top, int rows, int16_t *strip, Columns out)
{
    size_t width = padded(out.high - out.low);
    for (int row = 0; row < LANES; row++) {
        if (row < rows)
            filter_rows(plane, top + row, out.low, width, strip + (size_t)row * width);
        else
            memset(strip + (size_t)row * width, 0, width * sizeof(int16_t));
    }
    for (int x = 0; x < out.high - out.low; x += LANES)
        transpose(strip + x, width, out.vectors + x * LANES);
}

#define FRACTION(value) splat((int16_t)((value) * 32768))

/* Around 0. A narrow plane is widened as libjpeg does it, with 3 parts of the nearer value to 1. */
TARGET static inline Vector chroma_at(Columns columns, bool is_narrow, int x)
{
    int nearer = x >> is_narrow, farther = nearer + (x & 1 ? 1 : -1);
    Vector value = load(columns.vectors + (nearer - columns.low) * LANES);
    if (is_narrow && columns.low <= farther && farther < columns.high) {
        Vector other = load(columns.vectors + (farther - columns.low) * LANES);
        value = add(multiply(value, FRACTION(0.75)), multiply(other, FRACTION(0.25)));
    }
    return add(value, splat(-(128 << POINT)));
}

/* `out` gets a red, a green and a blue vector for each column. */
TARGET static void convert_colour(const Plane *planes, bool is_grey, const Columns *columns,
                                  int16_t *out)
{
    Columns lumas = columns[0], blues = columns[1], reds = columns[2];
    bool has_narrow_blue = !is_grey && planes[1].is_narrow;
    bool has_narrow_red = !is_grey && planes[2].is_narrow;
    for (int x = lumas.low; x < lumas.high; x++) {
        Vector luma = load(lumas.vectors + (x - lumas.low) * LANES);
        Vector blue = is_grey ? splat(0) : chroma_at(blues, has_narrow_blue, x);
        Vector red = is_grey ? splat(0) : chroma_at(reds, has_narrow_red, x);
        Vector shifts[3] = {
            add(red, multiply(red, FRACTION(0.402))),
            add(multiply(blue, FRACTION(-0.344136)), multiply(red, FRACTION(-0.714136))),
            add(blue, multiply(blue, FRACTION(0.772))),
        };
        for (int channel = 0; channel < 3; channel++, out += LANES)
            store(out, between(add(luma, shifts[channel]), splat(0), splat(255 << POINT)));
    }
}

/* `tile` gets each channel as whole numbers, a vector for each of `count` output columns. */
TARGET static void make_tile(const Filter *filter, const int16_t *colours, int left, int count,
                             int16_t tile[3][LANES * LANES])
{
    for (int n = 0, output = left; n < count; n++, output++) {
        const int16_t *weights = filter->weights + (size_t)output * (size_t)filter->stride;
        const int16_t *column =
            colours + (size_t)(filter->starts[output] - filter->low) * 3 * LANES;
        Vector sums[3] = {splat(0), splat(0), splat(0)};
        for (int tap = 0, taps = filter->counts[output]; tap < taps; tap++) {
            Vector weight = splat(weights[tap]);
            for (int channel = 0; channel < 3; channel++, column += LANES)
                sums[channel] = add(sums[channel], multiply(load(column), weight));
        }
        for (int channel = 0; channel < 3; channel++)
            store(tile[channel] + n * LANES, multiply(sums[channel], splat(1 << (16 - POINT))));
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

TARGET bool RESAMPLE(const Plane *planes, int count, const Filter *filter, bool turns,
                     Buffer *strips, uint8_t *out)
{
    int height = planes[0].rows->outputs, width = filter->outputs;
    size_t size = LANES * padded(filter->high - filter->low + 2);
    size_t area = (size_t)height * (size_t)width;
    int16_t *strip = reserve(strips, 6 * size * sizeof(int16_t)); /* the colours reuse half */
    if (!strip)
        return false;
    Columns columns[3] = {{0}};
    for (int index = 0; index < count; index++)
        columns[index] = needed_of(&planes[index], filter, strip + (size_t)(3 + index) * size);
    _Alignas(32) int16_t tile[3][LANES * LANES] = {{0}}, upright[LANES * LANES];
    for (int top = 0; top < height; top += LANES) {
        int rows = height - top < LANES ? height - top : LANES;
        for (int index = 0; index < count; index++)
            make_columns(&planes[index], top, rows, strip, columns[index]);
        convert_colour(planes, count == 1, columns, strip);
        for (int left = 0; left < width; left += LANES) {
            int length = width - left < LANES ? width - left : LANES;
            make_tile(filter, strip, left, length, tile);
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
