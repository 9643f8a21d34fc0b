/* The operations of resample_plain.c for 64-bit Arm. */
#include "kernel.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define RESAMPLE resample_neon
#define TARGET

typedef struct {
    int16x8_t low, high;
} Vector;

static inline Vector splat(int16_t value)
{
    return (Vector){vdupq_n_s16(value), vdupq_n_s16(value)};
}
static inline Vector load(const int16_t *from)
{
    return (Vector){vld1q_s16(from), vld1q_s16(from + 8)};
}

static inline void store(int16_t *to, Vector value)
{
    vst1q_s16(to, value.low);
    vst1q_s16(to + 8, value.high);
}

static inline Vector add(Vector a, Vector b)
{
    return (Vector){vqaddq_s16(a.low, b.low), vqaddq_s16(a.high, b.high)};
}

static inline Vector between(Vector value, Vector low, Vector high)
{
    return (Vector){vminq_s16(vmaxq_s16(value.low, low.low), high.low),
                    vminq_s16(vmaxq_s16(value.high, low.high), high.high)};
}

static inline Vector multiply(Vector a, Vector b)
{
    return (Vector){vqrdmulhq_s16(a.low, b.low), vqrdmulhq_s16(a.high, b.high)};
}

static inline Vector widen(const uint8_t *from)
{
    uint8x16_t bytes = vld1q_u8(from);
    return (Vector){vreinterpretq_s16_u16(vshll_n_u8(vget_low_u8(bytes), 7)),
                    vreinterpretq_s16_u16(vshll_high_n_u8(bytes, 7))};
}

static inline void narrow(uint8_t *to, Vector value)
{
    vst1q_u8(to, vcombine_u8(vqmovun_s16(value.low), vqmovun_s16(value.high)));
}

static inline void interleave(const int16x8_t *in, int16x8_t *out)
{
    for (int n = 0; n < 4; n++) {
        out[2 * n] = vzip1q_s16(in[n], in[n + 4]);
        out[2 * n + 1] = vzip2q_s16(in[n], in[n + 4]);
    }
}

/* Three interleavings transpose 8 x 8. */
static inline void transpose(const int16_t *from, size_t stride, int16_t *to)
{
    for (size_t top = 0; top < LANES; top += 8) {
        for (size_t left = 0; left < LANES; left += 8) {
            int16x8_t a[8], b[8];
            for (size_t row = 0; row < 8; row++)
                a[row] = vld1q_s16(from + (top + row) * stride + left);
            interleave(a, b);
            interleave(b, a);
            interleave(a, b);
            for (size_t column = 0; column < 8; column++)
                vst1q_s16(to + (left + column) * LANES + top, b[column]);
        }
    }
}

#include "resample.h"
#endif
