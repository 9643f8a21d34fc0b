/* Colour jitter, grayscale, blur and solarizing, as `views/retouching.py` does them.
 *
 * The loops keep to 16 bits, and are plain enough for the compiler to make vector code of them.
 */
#include <math.h>
#include <string.h>

#include "kernel.h"

#define STEP static inline __attribute__((always_inline))

enum { BRIGHTNESS, CONTRAST, SATURATION, HUE, MOST_RADIUS = 3 * MOST_SIGMA };

/* `value` has 9 + `point` bits after the point. That is 13 where they fit. */
typedef struct {
    int16_t value, point;
} Factor;

STEP int16_t larger(int16_t a, int16_t b) { return a > b ? a : b; }
STEP int16_t smaller(int16_t a, int16_t b) { return a < b ? a : b; }
STEP int16_t absolute(int16_t a) { return larger(a, (int16_t)-a); }
STEP uint8_t to_byte(int16_t value) { return (uint8_t)smaller(larger(value, 0), 255); }

STEP Factor factor_of(float amount)
{
    int16_t point = amount < 4 ? 4 : 0;
    return (Factor){(int16_t)fmin(fmax(ldexp(amount, 9 + point) + 0.5, 0), INT16_MAX), point};
}

/* `value` from -255 to 255 times `factor` / 512. */
STEP int16_t times(int16_t value, int16_t factor)
{
    return (int16_t)((int32_t)(int16_t)(value * 128) * factor >> 16);
}

/* `factor` times as far from `base` as it was. */
STEP uint8_t moved(uint8_t value, int16_t base, Factor factor)
{
    int16_t distance = times((int16_t)(value - base), factor.value);
    return to_byte((int16_t)(base + (factor.point ? (int16_t)(distance >> 4) : distance)));
}

STEP uint8_t grey_of(uint8_t red, uint8_t green, uint8_t blue)
{
    return (uint8_t)((uint16_t)(77 * red + 150 * green + 29 * blue + 128) >> 8);
}

STEP void move_all(uint8_t *values, size_t count, int16_t base, Factor factor)
{
    for (size_t n = 0; n < count; n++)
        values[n] = moved(values[n], base, factor);
}

STEP int16_t mean_grey(const uint8_t *red, const uint8_t *green, const uint8_t *blue, size_t area)
{
    uint64_t sum = area / 2;
    for (size_t first = 0; first < area; first += 256) {
        uint16_t some = 0;
        for (size_t n = first, end = first + 256 < area ? first + 256 : area; n < end; n++)
            some += grey_of(red[n], green[n], blue[n]);
        sum += some;
    }
    return (int16_t)(sum / area);
}

STEP void saturate(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue,
                   size_t area, Factor factor)
{
    for (size_t n = 0; n < area; n++) {
        int16_t grey = grey_of(red[n], green[n], blue[n]);
        red[n] = moved(red[n], grey, factor);
        green[n] = moved(green[n], grey, factor);
        blue[n] = moved(blue[n], grey, factor);
    }
}

/* `hue` is how far the pixel's hue is from the channel's own, in units of which a turn has 6 *
 * `span`, which saves a division. Both have 3 bits after the point. */
STEP uint8_t channel_at(int16_t hue, int16_t top, int16_t span)
{
    int16_t distance = smaller(absolute(hue), absolute((int16_t)(absolute(hue) - 6 * span)));
    int16_t below = smaller(larger((int16_t)(distance - span), 0), span);
    return (uint8_t)(top - ((int16_t)(below + 3) >> 3));
}

STEP void shift_hue(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue,
                    size_t area, float turns)
{
    int16_t shift = (int16_t)(fmin(fmax(turns, -0.5), 0.5) * 6 * 8 * 512);
    for (size_t n = 0; n < area; n++) {
        int16_t r = red[n], g = green[n], b = blue[n], top = larger(r, larger(g, b));
        int16_t span = (int16_t)(top - smaller(r, smaller(g, b)));
        int16_t from_red = (int16_t)(g - b), from_green = (int16_t)(b - r + 2 * span);
        int16_t from_blue = (int16_t)(r - g + 4 * span), fine = (int16_t)(8 * span);
        int16_t hue = r == top ? from_red : g == top ? from_green : from_blue;
        hue = (int16_t)(8 * hue + times(span, shift));
        red[n] = channel_at(hue, top, fine);
        green[n] = channel_at((int16_t)(hue - 2 * fine), top, fine);
        blue[n] = channel_at((int16_t)(hue - 4 * fine), top, fine);
    }
}

STEP void make_grey(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue,
                    size_t area)
{
    for (size_t n = 0; n < area; n++)
        red[n] = green[n] = blue[n] = grey_of(red[n], green[n], blue[n]);
}

/* The edge itself is not repeated. */
STEP int reflected(int place, int length)
{
    while (length > 1 && (place < 0 || place >= length))
        place = place < 0 ? -place : 2 * (length - 1) - place;
    return length > 1 ? place : 0;
}

STEP uint16_t share_of(uint16_t value, uint16_t weight)
{
    return (uint16_t)((uint32_t)value * weight >> 16);
}

/* Values have 7 bits after the point, so that two can be added before they are weighed. `source`
 * has them for the plane and for `radius` more rows and columns on each side, which is a
 * multiple of 3. */
STEP void weigh(const uint16_t *restrict source, size_t step, size_t count, const uint16_t *weights,
                int radius, uint16_t *restrict out)
{
    uint16_t lost = (uint16_t)((radius + 1) / 2); /* on average, by rounding each share down */
    uint16_t middle = weights[0];
    for (size_t tap = 1; tap <= (size_t)radius; tap += 3) {
        const uint16_t *before = source - tap * step, *after = source + tap * step;
        uint16_t near = weights[tap], next = weights[tap + 1], far = weights[tap + 2];
        for (size_t n = 0; n < count; n++) {
            uint16_t sum = tap == 1 ? (uint16_t)(share_of(source[n], middle) + lost) : out[n];
            sum += share_of((uint16_t)(before[n] + after[n]), near);
            sum += share_of((uint16_t)((before - step)[n] + (after + step)[n]), next);
            sum += share_of((uint16_t)((before - 2 * step)[n] + (after + 2 * step)[n]), far);
            out[n] = sum;
        }
    }
}

STEP bool blur(uint8_t *pixels, int height, int width, float sigma, Buffer *buffer)
{
    int radius = 3 * (int)ceilf(sigma);
    double bell[MOST_RADIUS + 1], total = -1;
    uint16_t weights[MOST_RADIUS + 1];
    for (int tap = 0; tap <= radius; tap++)
        total += 2 * (bell[tap] = exp(-0.5 * (tap / (double)sigma) * (tap / (double)sigma)));
    for (int tap = 0; tap <= radius; tap++)
        weights[tap] = (uint16_t)fmin(65535, 65536 * bell[tap] / total + 0.5);
    size_t margin = (size_t)radius, stride = (size_t)width + 2 * margin;
    size_t padded = stride * ((size_t)height + 2 * margin);
    /* Several rows at a time make long loops, and still stay in the cache. */
    size_t band = 4096 / stride + 1;
    uint16_t *source = reserve(buffer, (padded + 2 * band * stride) * sizeof(uint16_t));
    if (!source)
        return false;
    uint16_t *down = source + padded, *across = down + band * stride;
    for (int channel = 0; channel < 3; channel++, pixels += (size_t)height * (size_t)width) {
        for (int row = -radius; row < height + radius; row++) {
            const uint8_t *restrict from = pixels + (size_t)reflected(row, height) * (size_t)width;
            uint16_t *restrict to = source + (size_t)(row + radius) * stride + margin;
            for (int x = 0; x < width; x++)
                to[x] = (uint16_t)(from[x] << 7);
            for (int x = 1; x <= radius; x++) {
                to[-x] = to[reflected(-x, width)];
                to[width - 1 + x] = to[reflected(width - 1 + x, width)];
            }
        }
        for (size_t top = 0; top < (size_t)height; top += band) {
            size_t rows = (size_t)height - top < band ? (size_t)height - top : band;
            weigh(source + (top + margin) * stride, stride, rows * stride, weights, radius, down);
            weigh(down + margin, 1, rows * stride - 2 * margin, weights, radius, across);
            for (size_t row = 0; row < rows; row++) {
                const uint16_t *restrict from = across + row * stride;
                uint8_t *restrict to = pixels + (top + row) * (size_t)width;
                for (int x = 0; x < width; x++) {
                    uint16_t value = (uint16_t)(from[x] + 64) >> 7;
                    to[x] = (uint8_t)(value < 255 ? value : 255);
                }
            }
        }
    }
    return true;
}

STEP bool retouch(uint8_t *pixels, int height, int width, const Look *look, Buffer *buffer)
{
    size_t area = (size_t)height * (size_t)width;
    uint8_t *red = pixels, *green = red + area, *blue = green + area;
    for (int turn = 0; turn < 4; turn++) {
        float step = look->order[turn], amount = look->amounts[turn];
        if (step == BRIGHTNESS && amount != 1)
            move_all(pixels, 3 * area, 0, factor_of(amount));
        else if (step == CONTRAST && amount != 1)
            move_all(pixels, 3 * area, mean_grey(red, green, blue, area), factor_of(amount));
        else if (step == SATURATION && amount != 1)
            saturate(red, green, blue, area, factor_of(amount));
        else if (step == HUE && amount != 0)
            shift_hue(red, green, blue, area, amount);
    }
    if (look->is_grey)
        make_grey(red, green, blue, area);
    bool blurs = look->sigma > 0 && look->sigma <= MOST_SIGMA;
    if (blurs && !blur(pixels, height, width, look->sigma, buffer))
        return false;
    if (look->solarizes)
        for (size_t n = 0; n < 3 * area; n++)
            pixels[n] = pixels[n] < 128 ? pixels[n] : 255 - pixels[n];
    return true;
}

bool retouch_plain(uint8_t *pixels, int height, int width, const Look *look, Buffer *buffer)
{
    return retouch(pixels, height, width, look, buffer);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) bool retouch_avx2(uint8_t *pixels, int height, int width,
                                                  const Look *look, Buffer *buffer)
{
    return retouch(pixels, height, width, look, buffer);
}
#endif
