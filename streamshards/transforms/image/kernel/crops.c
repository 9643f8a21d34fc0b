/* Random resized crops, with the very draws of `geometry.Framing.plan`. */
#include <math.h>

#include "kernel.h"

enum { TRIES = 10, FLIP_DRAW = 0, TOP_DRAW = 100, LEFT_DRAW = 101 };

/* As `seeds.uniform`. */
static double uniform(uint64_t seed, int counter)
{
    uint64_t value = seed + (uint64_t)(counter + 1) * 0x9E3779B97F4A7C15u;
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 27) * 0x94D049BB133111EBu;
    return (double)((value ^ value >> 31) >> 11) / 0x1p53;
}

static Axis axis_of(int32_t start, int32_t length, int32_t resized)
{
    return (Axis){start, length, resized, 0, resized};
}

static Axis centred(int32_t side, double wanted, int32_t resized)
{
    int32_t length = (int32_t)fmax(1, fmin(side, nearbyint(wanted)));
    return axis_of((side - length) / 2, length, resized);
}

static Cut upright_cut(int32_t height, int32_t width, const Framing *framing, uint64_t seed)
{
    const double *scale = framing->scale, *ratio = framing->ratio;
    for (int attempt = 1; attempt <= TRIES; attempt++) {
        double share = scale[0] + uniform(seed, 2 * attempt) * (scale[1] - scale[0]);
        double area = (double)height * width * share;
        double aspect = ratio[0] * pow(ratio[1] / ratio[0], uniform(seed, 2 * attempt + 1));
        double rows = nearbyint(sqrt(area / aspect)), columns = nearbyint(sqrt(area * aspect));
        if (0 < rows && rows <= height && 0 < columns && columns <= width) {
            int32_t top = (int32_t)(uniform(seed, TOP_DRAW) * (height - rows + 1));
            int32_t left = (int32_t)(uniform(seed, LEFT_DRAW) * (width - columns + 1));
            return (Cut){.rows = axis_of(top, (int32_t)rows, framing->height),
                         .columns = axis_of(left, (int32_t)columns, framing->width)};
        }
    }
    return (Cut){.rows = centred(height, width / ratio[0], framing->height),
                 .columns = centred(width, height * ratio[1], framing->width)};
}

Cut draw_cut(int32_t height, int32_t width, Turn turn, const Framing *framing, uint64_t seed)
{
    int32_t tall = turn.transpose ? width : height, wide = turn.transpose ? height : width;
    Cut cut = upright_cut(tall, wide, framing, seed ^= framing->salt);
    if (turn.flip_rows)
        cut.rows.start = tall - cut.rows.start - cut.rows.length;
    if (turn.flip_columns)
        cut.columns.start = wide - cut.columns.start - cut.columns.length;
    turn.flip_columns ^= uniform(seed, FLIP_DRAW) < framing->flip;
    return turn.transpose ? (Cut){cut.columns, cut.rows, turn} : (Cut){cut.rows, cut.columns, turn};
}
