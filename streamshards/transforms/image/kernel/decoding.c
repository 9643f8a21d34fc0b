/* Decodes a JPEG to its Y, Cb and Cr planes, each at the size at which it is stored. */
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

#include "kernel.h"

#ifndef LIBJPEG_TURBO_VERSION
#error "the kernel needs libjpeg-turbo, since another libjpeg is slower than the libraries"
#endif
#if JPEG_LIB_VERSION >= 70
#define BLOCK_SIZE(component) ((component)->DCT_v_scaled_size)
#define LEAST_BLOCK_SIZE(jpeg) ((jpeg)->min_DCT_v_scaled_size)
#else
#define BLOCK_SIZE(component) ((component)->DCT_scaled_size)
#define LEAST_BLOCK_SIZE(jpeg) ((jpeg)->min_DCT_scaled_size)
#endif

enum { SHORTEST_SIDE = 16, MOST_SCANS = 100, MOST_BAND_ROWS = 4 * DCTSIZE };

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf way_out;
    Filter rows[2], columns; /* the rows of luma, and of chroma */
    Plane planes[3];
    JDIMENSION bands_needed; /* if reading may stop after so many, else 0 */
    int scan_left;           /* the latest scan whose rest was leapt over */
} Decoder;

static void give_up(j_common_ptr jpeg) { longjmp(((Decoder *)jpeg)->way_out, 1); }

static void give_up_at_a_warning(j_common_ptr jpeg, int level)
{
    Decoder *decoder = (Decoder *)jpeg;
    bool is_our_leap = jpeg->err->msg_code == JWRN_HIT_MARKER &&
                       decoder->scan_left == decoder->jpeg.input_scan_number;
    if (level < 0 && !is_our_leap)
        give_up(jpeg);
}

/* libjpeg then finds that the scan's data has ended, and passes over its remaining blocks. */
static void leap_to_the_next_marker(struct jpeg_source_mgr *source)
{
    const uint8_t *at = source->next_input_byte, *end = at + source->bytes_in_buffer;
    while (end - at > 1 && (at = memchr(at, 0xFF, (size_t)(end - at - 1)))) {
        if (at[1]) {
            source->next_input_byte = at, source->bytes_in_buffer = (size_t)(end - at);
            return;
        }
        at += 2;
    }
}

/* Called for each band of each scan of a progressive picture. */
static void watch_the_scans(j_common_ptr common)
{
    Decoder *decoder = (Decoder *)common;
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    if (jpeg->input_scan_number > MOST_SCANS)
        give_up(common);
    bool is_below = decoder->bands_needed && jpeg->input_iMCU_row >= decoder->bands_needed &&
                    jpeg->input_iMCU_row < jpeg->total_iMCU_rows;
    if (is_below && jpeg->progressive_mode && !jpeg->arith_code && !jpeg->restart_interval &&
        !jpeg->unread_marker && decoder->scan_left != jpeg->input_scan_number) {
        decoder->scan_left = jpeg->input_scan_number;
        leap_to_the_next_marker(jpeg->src);
    }
}

static bool is_as_planned(const struct jpeg_decompress_struct *jpeg, const Plan *plan)
{
    bool is_grey = jpeg->jpeg_color_space == JCS_GRAYSCALE && jpeg->num_components == 1;
    bool is_colour = jpeg->jpeg_color_space == JCS_YCbCr && jpeg->num_components == 3;
    return (is_grey || is_colour) && jpeg->data_precision == 8 &&
           jpeg->image_height == (JDIMENSION)plan->height && plan->height >= SHORTEST_SIDE &&
           jpeg->image_width == (JDIMENSION)plan->width && plan->width >= SHORTEST_SIDE;
}

/* How many decoded pixels share a value of the component. 0 unless that is 1 or 2. */
static int subsampling(const struct jpeg_decompress_struct *jpeg, int index, bool of_rows)
{
    const jpeg_component_info *component = &jpeg->comp_info[index];
    int all =
        (of_rows ? jpeg->max_v_samp_factor : jpeg->max_h_samp_factor) * LEAST_BLOCK_SIZE(jpeg);
    int own =
        (of_rows ? component->v_samp_factor : component->h_samp_factor) * BLOCK_SIZE(component);
    return all == own ? 1 : all == 2 * own ? 2 : 0;
}

static bool make_filters(Decoder *decoder, const Cut *cut, int shrink, Workspace *workspace)
{
    const struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    /* The flips are those of the upright picture, whose rows may be the stored columns. */
    bool flips_rows = cut->turn.transpose ? cut->turn.flip_columns : cut->turn.flip_rows;
    bool flips_columns = cut->turn.transpose ? cut->turn.flip_rows : cut->turn.flip_columns;
    bool is_made[2] = {false, false};
    for (int index = 0; index < jpeg->num_components; index++) {
        const jpeg_component_info *component = &jpeg->comp_info[index];
        int down = subsampling(jpeg, index, true), across = subsampling(jpeg, index, false);
        if (!down || !across || (!index && down * across > 1))
            return false;
        int slot = down - 1, height = (int)component->downsampled_height;
        if (!is_made[slot] && !make_filter(&decoder->rows[slot], &workspace->filters[slot],
                                           cut->rows, shrink, slot, height, flips_rows))
            return false;
        is_made[slot] = true;
        Plane *plane = &decoder->planes[index];
        plane->width = (int)component->downsampled_width;
        plane->is_narrow = across == 2;
        plane->rows = &decoder->rows[slot];
    }
    return make_filter(&decoder->columns, &workspace->filters[2], cut->columns, shrink, false,
                       decoder->planes[0].width, flips_columns);
}

/* libjpeg gives a band of so many rows of the component at a time. */
static int band_rows(const jpeg_component_info *component)
{
    return component->v_samp_factor * BLOCK_SIZE(component);
}

/* For the rows that the filters use, or for all of them. */
static bool make_room(Decoder *decoder, bool for_all, Workspace *workspace)
{
    for (int index = 0; index < decoder->jpeg.num_components; index++) {
        const jpeg_component_info *component = &decoder->jpeg.comp_info[index];
        Plane *plane = &decoder->planes[index];
        int band = band_rows(component);
        int high = for_all ? (int)component->downsampled_height : plane->rows->high;
        size_t width = (size_t)component->width_in_blocks * (size_t)BLOCK_SIZE(component);
        plane->top = for_all ? 0 : plane->rows->low / band * band;
        plane->bottom = (high + band - 1) / band * band;
        plane->stride = (width + OVERREAD + 63) & ~(size_t)63;
        size_t rows = (size_t)(plane->bottom - plane->top);
        plane->pixels = reserve(&workspace->planes[index], plane->stride * rows);
        if (!plane->pixels || band > MOST_BAND_ROWS)
            return false;
    }
    return true;
}

static JDIMENSION bands_needed(const Decoder *decoder)
{
    int most = 0;
    for (int index = 0; index < decoder->jpeg.num_components; index++) {
        int bands = decoder->planes[index].bottom / band_rows(&decoder->jpeg.comp_info[index]);
        most = bands > most ? bands : most;
    }
    return (JDIMENSION)most;
}

/* Bands outside the crop are not made into pixels. Unless it stops early, their data is still
 * read, to see it whole. */
static bool read_bands(Decoder *decoder)
{
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    JSAMPROW rows[3][MOST_BAND_ROWS];
    JSAMPARRAY bands[3] = {rows[0], rows[1], rows[2]};
    JDIMENSION height = (JDIMENSION)(jpeg->max_v_samp_factor * LEAST_BLOCK_SIZE(jpeg));
    for (int number = 0; jpeg->output_scanline < jpeg->output_height; number++) {
        if (number && (JDIMENSION)number == decoder->bands_needed)
            break;
        for (int index = 0; index < jpeg->num_components; index++) {
            jpeg_component_info *component = &jpeg->comp_info[index];
            const Plane *plane = &decoder->planes[index];
            int count = band_rows(component), top = number * count;
            component->component_needed = top >= plane->top && top < plane->bottom;
            for (int row = 0; row < count; row++) {
                int place = component->component_needed ? top - plane->top + row : row;
                rows[index][row] = plane->pixels + (size_t)place * plane->stride;
            }
        }
        if (jpeg_read_raw_data(jpeg, bands, height) != height)
            return false;
    }
    return true;
}

/* Any call of libjpeg may leave it through `way_out`. */
static bool decode(Decoder *decoder, const uint8_t *data, size_t size, const Plan *plan, int count,
                   Resampler *resample, Workspace *workspace, uint8_t *out, const int64_t *places)
{
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    jpeg_create_decompress(jpeg);
    jpeg->progress = &decoder->progress;
    jpeg_mem_src(jpeg, data, (unsigned long)size);
    if (jpeg_read_header(jpeg, TRUE) != JPEG_HEADER_OK || !is_as_planned(jpeg, plan))
        return false;
    jpeg->raw_data_out = TRUE;
    jpeg->do_block_smoothing = !plan->drops_a_bit; /* it would guess at that bit, slowly */
    jpeg->out_color_space = jpeg->jpeg_color_space;
    jpeg->scale_num = 1;
    jpeg->scale_denom = (unsigned)plan->shrink;
    jpeg_calc_output_dimensions(jpeg);
    if (!make_filters(decoder, plan->cuts, plan->shrink, workspace) ||
        !make_room(decoder, count > 1, workspace))
        return false;
    /* Only a file that has its end marker, so that a cut one is still found out. */
    if (plan->stops_early && data[size - 2] == 0xFF && data[size - 1] == JPEG_EOI)
        decoder->bands_needed = bands_needed(decoder);
    if (!jpeg_start_decompress(jpeg))
        return false;
    if (!workspace->is_plain)
        use_own_huffman(jpeg, &workspace->scan);
    if (!read_bands(decoder))
        return false;
    for (int n = 0; n < count; n++) {
        const Cut *cut = &plan->cuts[n];
        if ((n && !make_filters(decoder, cut, plan->shrink, workspace)) ||
            !resample(decoder->planes, jpeg->num_components, &decoder->columns, cut->turn.transpose,
                      &workspace->strips, out + places[n]))
            return false;
    }
    return jpeg->output_scanline < jpeg->output_height || jpeg_finish_decompress(jpeg);
}

bool decode_picture(const uint8_t *data, size_t size, const Plan *plan, int count,
                    Resampler *resample, Workspace *workspace, uint8_t *out, const int64_t *places)
{
    Decoder decoder = {.progress.progress_monitor = watch_the_scans};
    volatile bool is_done = false;
    decoder.jpeg.err = jpeg_std_error(&decoder.errors);
    decoder.errors.error_exit = give_up;
    decoder.errors.emit_message = give_up_at_a_warning;
    if (!setjmp(decoder.way_out))
        is_done = decode(&decoder, data, size, plan, count, resample, workspace, out, places);
    jpeg_destroy_decompress(&decoder.jpeg);
    return is_done;
}
