/* The operations of resample_plain.c for x86-64 processors that have AVX2. */
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

#define RESAMPLE resample_avx2
#define TARGET __attribute__((target("avx2")))

typedef __m256i Vector;

TARGET static inline Vector splat(int16_t value) { return _mm256_set1_epi16(value); }
TARGET static inline Vector load(const int16_t *from) { return _mm256_loadu_si256((void *)from); }
TARGET static inline void store(int16_t *to, Vector v) { _mm256_storeu_si256((void *)to, v); }
TARGET static inline Vector add(Vector a, Vector b) { return _mm256_add_epi16(a, b); }
TARGET static inline Vector multiply(Vector a, Vector b) { return _mm256_mulhrs_epi16(a, b); }

TARGET static inline Vector widen(const uint8_t *from)
{
    return _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128((void *)from)), 7);
}

TARGET static inline void narrow(uint8_t *to, Vector value)
{
    __m128i low = _mm256_castsi256_si128(value), high = _mm256_extracti128_si256(value, 1);
    _mm_storeu_si128((void *)to, _mm_packus_epi16(low, high));
}

TARGET static inline void interleave(const Vector *in, Vector *out)
{
    for (int n = 0; n < 4; n++) {
        out[2 * n] = _mm256_unpacklo_epi16(in[n], in[n + 4]);
        out[2 * n + 1] = _mm256_unpackhi_epi16(in[n], in[n + 4]);
    }
}

/* Three interleavings transpose 8 x 8. Each half of a vector does one such square. */
TARGET static inline void transpose(const int16_t *from, size_t stride, int16_t *to)
{
    for (size_t left = 0; left < LANES; left += 8) {
        Vector a[8], b[8];
        for (size_t row = 0; row < 8; row++) {
            const int16_t *upper = from + row * stride + left, *lower = upper + 8 * stride;
            a[row] = _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((void *)upper)),
                                             _mm_loadu_si128((void *)lower), 1);
        }
        interleave(a, b);
        interleave(b, a);
        interleave(a, b);
        for (size_t column = 0; column < 8; column++)
            store(to + (left + column) * LANES, b[column]);
    }
}

#include "resample.h"
#endif
