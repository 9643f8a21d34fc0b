/* A faster reader of a baseline JPEG's entropy data, which is half of the time of a picture.
 *
 * libjpeg reads a code and then its value, and looks for markers as it goes. This takes the
 * markers out first, and finds most codes together with their values in one look-up. It gives
 * libjpeg the same coefficients, and gives up on a picture at any sign of damage.
 */
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include "kernel.h"

/* Only this header says where libjpeg keeps its own reader. Without it, that one stays. */
#if !__has_include(<jpegint.h>)
void use_own_huffman(struct jpeg_decompress_struct *jpeg, Buffer *buffer) {}
#else
#include <jpegint.h>

enum { LOOK_AHEAD = 11, LONGEST_CODE = 16, LONGEST_MCU = D_MAX_BLOCKS_IN_MCU * DCTSIZE2 * 4 + 16 };

/* A coefficient lies `step` places after the one before. If its value is beyond the look-ahead,
 * `bits` is 0, `step` the length of its code, or 0 if that is too, and `value` its symbol. */
typedef struct {
    uint8_t bits, step;
    int16_t value;
} Entry;

typedef struct {
    Entry entries[1 << LOOK_AHEAD];
    int32_t ends[LONGEST_CODE + 1], offsets[LONGEST_CODE + 1]; /* of the codes of each length */
    const JHUFF_TBL *codes;
} Table;

/* `bits` has `count` unread bits at its top. */
typedef struct {
    const uint8_t *next;
    uint64_t bits, count;
} Bits;

typedef struct {
    Table tables[2][NUM_HUFF_TBLS]; /* for DC, and for AC */
    Bits reader;
    const uint8_t *end;
    size_t mcus_left;
    unsigned last_dc[MAX_COMPS_IN_SCAN];
    uint8_t data[];
} Scan;

/* As in libjpeg, a step past the block's end lands on its last place. */
static const uint8_t PLACES[2 * DCTSIZE2] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,
    12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28,
    35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
    58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, [63 ... 127] = 63,
};

static inline Entry entry_of(int symbol, int length, int raw)
{
    int size = symbol & 15, step = size || symbol == 0xF0 ? (symbol >> 4) + 1 : DCTSIZE2;
    int value = size && raw < 1 << (size - 1) ? raw + 1 - (1 << size) : raw;
    return (Entry){(uint8_t)(length + size), (uint8_t)step, (int16_t)value};
}

/* libjpeg has checked that the codes fit their lengths. */
static void make_table(Table *table, const JHUFF_TBL *codes)
{
    if (table->codes)
        return;
    table->codes = codes;
    Entry *entry = table->entries;
    for (int length = 1, code = 0, number = 0; length <= LONGEST_CODE; length++, code *= 2) {
        table->offsets[length] = number - code;
        for (int left = codes->bits[length]; left; left--, code++, number++) {
            int symbol = codes->huffval[number], rest = LOOK_AHEAD - length;
            int spare = rest - (symbol & 15);
            for (int n = 0; rest >= 0 && n < 1 << rest; n++)
                *entry++ = spare >= 0 ? entry_of(symbol, length, n >> spare)
                                      : (Entry){0, (uint8_t)length, (int16_t)symbol};
        }
        table->ends[length] = code;
    }
    memset(entry, 0, (size_t)(table->entries + (1 << LOOK_AHEAD) - entry) * sizeof(Entry));
}

/* Its `bits` are 0 if no code fits. */
static inline Entry long_entry(const Table *table, Entry entry, uint64_t bits)
{
    int length = entry.step, symbol = entry.value;
    for (int tried = LOOK_AHEAD + 1; !length && tried <= LONGEST_CODE; tried++) {
        int code = (int)(bits >> (64 - tried));
        if (code < table->ends[tried])
            length = tried, symbol = table->codes->huffval[code + table->offsets[tried]];
    }
    return entry_of(symbol, length, (int)(bits << length >> 1 >> (63 - (symbol & 15))));
}

static inline __attribute__((always_inline)) Entry read_entry(j_decompress_ptr jpeg,
                                                              const Table *table, Bits *reader)
{
    /* At least 25 bits are left from the last time, so the look-up need not wait for more. */
    Entry entry = table->entries[reader->bits >> (64 - LOOK_AHEAD)];
    uint64_t more;
    memcpy(&more, reader->next, sizeof more);
    more = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? more : __builtin_bswap64(more);
    reader->bits |= more >> reader->count;
    reader->next += (63 - reader->count) / 8;
    reader->count |= 56;
    if (__builtin_expect(!entry.bits, 0) && !(entry = long_entry(table, entry, reader->bits)).bits)
        jpeg->err->error_exit((j_common_ptr)jpeg);
    reader->bits <<= entry.bits;
    reader->count -= entry.bits;
    return entry;
}

static inline __attribute__((always_inline)) boolean read_mcu(j_decompress_ptr jpeg,
                                                              JBLOCKROW *blocks)
{
    Scan *scan = jpeg->client_data;
    Bits reader = scan->reader;
    for (int number = 0; number < jpeg->blocks_in_MCU; number++) {
        int member = jpeg->MCU_membership[number];
        const jpeg_component_info *component = jpeg->cur_comp_info[member];
        const Table *dc = &scan->tables[0][component->dc_tbl_no];
        const Table *ac = &scan->tables[1][component->ac_tbl_no];
        JCOEF *block = *blocks[number];
        block[0] = (JCOEF)(scan->last_dc[member] += (unsigned)read_entry(jpeg, dc, &reader).value);
        for (size_t place = 0; place < DCTSIZE2 - 1;) {
            Entry entry = read_entry(jpeg, ac, &reader);
            block[PLACES[place += entry.step]] = entry.value;
        }
    }
    scan->reader = reader;
    ptrdiff_t bits_left = 8 * (scan->end - reader.next) + (ptrdiff_t)reader.count;
    if (bits_left < 0 || (!--scan->mcus_left && bits_left >= 16))
        jpeg->err->error_exit((j_common_ptr)jpeg);
    return TRUE;
}

static boolean read_mcu_plain(j_decompress_ptr jpeg, JBLOCKROW *blocks)
{
    return read_mcu(jpeg, blocks);
}

#ifdef __x86_64__
__attribute__((target("bmi2"))) static boolean read_mcu_bmi2(j_decompress_ptr jpeg,
                                                             JBLOCKROW *blocks)
{
    return read_mcu(jpeg, blocks);
}
#endif

/* Copies the data without the zeros that follow each 0xFF, and leaves the source at the marker. */
static uint8_t *take_data(struct jpeg_source_mgr *source, uint8_t *out)
{
    const uint8_t *at = source->next_input_byte, *end = at + source->bytes_in_buffer, *found;
    while (end - at > 1 && (found = memchr(at, 0xFF, (size_t)(end - at - 1)))) {
        memcpy(out, at, (size_t)(found - at) + 1);
        out += found - at;
        if (found[1]) {
            source->next_input_byte = found, source->bytes_in_buffer = (size_t)(end - found);
            return out;
        }
        out++, at = found + 2;
    }
    return NULL;
}

void use_own_huffman(struct jpeg_decompress_struct *jpeg, Buffer *buffer)
{
    bool has_whole_blocks = !jpeg_has_multiple_scans(jpeg) && jpeg->Se == DCTSIZE2 - 1;
    if (!has_whole_blocks || jpeg->arith_code || jpeg->restart_interval)
        return;
    Scan *scan = reserve(buffer, sizeof(Scan) + jpeg->src->bytes_in_buffer + LONGEST_MCU);
    uint8_t *end = scan ? take_data(jpeg->src, scan->data) : NULL;
    if (!end)
        return;
    memset(end, 0, LONGEST_MCU);
    for (int n = 0; n < NUM_HUFF_TBLS; n++)
        scan->tables[0][n].codes = scan->tables[1][n].codes = NULL;
    for (int member = 0; member < jpeg->comps_in_scan; member++) {
        int dc = jpeg->cur_comp_info[member]->dc_tbl_no,
            ac = jpeg->cur_comp_info[member]->ac_tbl_no;
        make_table(&scan->tables[0][dc], jpeg->dc_huff_tbl_ptrs[dc]);
        make_table(&scan->tables[1][ac], jpeg->ac_huff_tbl_ptrs[ac]);
        scan->last_dc[member] = 0;
    }
    uint64_t first = (uint64_t)scan->data[0] << 56 | (uint64_t)scan->data[1] << 48;
    scan->reader = (Bits){scan->data + 2, first, 16};
    scan->end = end;
    scan->mcus_left = (size_t)jpeg->MCUs_per_row * jpeg->MCU_rows_in_scan;
    jpeg->client_data = scan;
    jpeg->entropy->decode_mcu = read_mcu_plain;
#ifdef __x86_64__
    if (__builtin_cpu_supports("bmi2"))
        jpeg->entropy->decode_mcu = read_mcu_bmi2;
#endif
}
#endif
