/* The operations in plain C, which also says what each one does. */
#include <string.h>

#include "kernel.h"

#define RESAMPLE resample_plain
#define TARGET
#define EACH_LANE(value)                                                                           \
    Vector result;                                                                                 \
    for (int n = 0; n < LANES; n++)                                                                \
        result.lanes[n] = (int16_t)(value);                                                        \
    return result

typedef struct {
    int16_t lanes[LANES];
} Vector;

static inline int within(int x, int low, int high) { return x < low ? low : x > high ? high : x; }
static inline Vector splat(int16_t value) { EACH_LANE(value); }
static inline Vector load(const int16_t *from) { EACH_LANE(from[n]); }
static inline Vector widen(const uint8_t *from) { EACH_LANE(from[n] << 7); }
static inline void store(int16_t *to, Vector value) { memcpy(to, &value, sizeof value); }

static inline Vector add(Vector a, Vector b)
{
    EACH_LANE(within(a.lanes[n] + b.lanes[n], INT16_MIN, INT16_MAX));
}

static inline Vector between(Vector value, Vector low, Vector high)
{
    EACH_LANE(within(value.lanes[n], low.lanes[n], high.lanes[n]));
}

static inline Vector multiply(Vector a, Vector b)
{
    EACH_LANE((a.lanes[n] * b.lanes[n] + (1 << 14)) >> 15);
}

static inline void narrow(uint8_t *to, Vector value)
{
    for (int n = 0; n < LANES; n++)
        to[n] = (uint8_t)within(value.lanes[n], 0, 255);
}

static inline void transpose(const int16_t *from, size_t stride, int16_t *to)
{
    for (size_t row = 0; row < LANES; row++)
        for (size_t column = 0; column < LANES; column++)
            to[column * LANES + row] = from[row * stride + column];
}

#include "resample.h"
