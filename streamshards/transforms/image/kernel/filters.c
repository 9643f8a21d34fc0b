/* The weights of antialiased bicubic resizing along one axis. */
#include <string.h>

#include "kernel.h"

/* Each weight adds a rounding error, so a picture that shrinks further is left to the libraries. */
enum { MOST_SCALE = 16, MOST_TAPS = 4 * MOST_SCALE + 4 };

static inline float catmull_rom(float x)
{
    x = x < 0 ? -x : x;
    float near = (1.5f * x - 2.5f) * x * x + 1, far = ((-0.5f * x + 2.5f) * x - 4) * x + 2;
    return x < 1 ? near : x < 2 ? far : 0;
}

static inline int clamped(int value, int low, int high)
{
    return value < low ? low : value > high ? high : value;
}

/* Folds libjpeg's enlarging of chroma, 3 parts of the nearer value to 1, into the weights. */
static void halve(float *weights, int *start, int *count, int side)
{
    float halved[MOST_TAPS] = {0};
    int first = clamped((*start - 1) / 2, 0, side - 1);
    int last = clamped((*start + *count) / 2, 0, side - 1);
    for (int n = 0; n < *count; n++) {
        int at = *start + n, nearer = at / 2, farther = nearer + (at % 2 ? 1 : -1);
        halved[clamped(nearer, first, last) - first] += 0.75f * weights[n];
        halved[clamped(farther, first, last) - first] += 0.25f * weights[n];
    }
    *start = first;
    *count = last - first + 1;
    memcpy(weights, halved, sizeof(float) * (size_t)*count);
}

/* Rounds the running sum and not each weight, so that they add up exactly. */
static void quantise(const float *weights, int count, float total, int16_t *out)
{
    float sum = 0, unit = (1 << WEIGHT_BITS) / total;
    int before = 0;
    for (int n = 0; n < count; n++) {
        sum += weights[n];
        int rounded = n == count - 1 ? 1 << WEIGHT_BITS : (int)(sum * unit + 32768.5f) - 32768;
        out[n] = (int16_t)(rounded - before);
        before = rounded;
    }
}

bool make_filter(Filter *filter, Buffer *buffer, Axis axis, int shrink, bool halved, int side,
                 bool reversed)
{
    double scale = (double)axis.length / axis.resized / shrink,
           origin = (double)axis.start / shrink;
    double spread = scale > 1 ? scale : 1;
    int low = axis.start / shrink, high = (axis.start + axis.length + shrink - 1) / shrink;
    if (scale > MOST_SCALE || (high + halved) >> halved > side)
        return false;
    size_t outputs = (size_t)axis.kept, stride = (size_t)(4 * spread) + 4;
    int32_t *table = reserve(buffer, outputs * (2 * sizeof(int32_t) + stride * sizeof(int16_t)));
    if (!table)
        return false;
    *filter = (Filter){
        axis.kept, (int)stride, side, 0, table, table + outputs, (int16_t *)(table + 2 * outputs),
    };
    for (int n = 0; n < axis.kept; n++) {
        double centre = origin + (axis.first + n + 0.5) * scale;
        int start = clamped((int)(centre - 2 * spread + 0.5), low, high - 1);
        int count = clamped((int)(centre + 2 * spread + 0.5), start + 1, high) - start;
        float weights[MOST_TAPS], total = 0;
        float distance = (float)((start + 0.5 - centre) / spread), step = (float)(1 / spread);
        for (int tap = 0; tap < count; tap++)
            total += weights[tap] = catmull_rom(distance + (float)tap * step);
        if (!(total > 0.25f))
            return false;
        if (halved)
            halve(weights, &start, &count, side);
        int place = reversed ? axis.kept - 1 - n : n;
        quantise(weights, count, total, filter->weights + (size_t)place * stride);
        filter->starts[place] = start;
        filter->counts[place] = count;
        filter->low = start < filter->low ? start : filter->low;
        filter->high = start + count > filter->high ? start + count : filter->high;
    }
    return true;
}
