/* Decodes a JPEG to its Y, Cb and Cr planes, each at the size at which it is stored. */
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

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
    Filter filters[4]; /* rows and columns of luma, then of chroma */
    Plane planes[3];
} Decoder;

static void give_up(j_common_ptr jpeg)
{
    longjmp(((Decoder *)jpeg)->way_out, 1);
}

static void give_up_at_a_warning(j_common_ptr jpeg, int level)
{
    if (level < 0)
        give_up(jpeg);
}

static void give_up_after_many_scans(j_common_ptr jpeg)
{
    if (((j_decompress_ptr)jpeg)->input_scan_number > MOST_SCANS)
        give_up(jpeg);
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
    int all = (of_rows ? jpeg->max_v_samp_factor : jpeg->max_h_samp_factor) * LEAST_BLOCK_SIZE(jpeg);
    int own = (of_rows ? component->v_samp_factor : component->h_samp_factor) * BLOCK_SIZE(component);
    return all == own ? 1 : all == 2 * own ? 2 : 0;
}

static bool make_filters(Decoder *decoder, const Plan *plan, Workspace *workspace)
{
    const struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    for (int of_rows = 0; of_rows < 2; of_rows++) {
        /* The flips are those of the upright picture, whose rows may be the stored columns. */
        bool reversed = of_rows != !!plan->transpose ? plan->flip_rows : plan->flip_columns;
        const Filter *filter = NULL;
        for (int index = 0, before = 0; index < jpeg->num_components; index++) {
            const jpeg_component_info *component = &jpeg->comp_info[index];
            int factor = subsampling(jpeg, index, of_rows), slot = 2 * !!index + !of_rows;
            int side = (int)(of_rows ? component->downsampled_height : component->downsampled_width);
            if (!factor || (index == 2 && factor != before))
                return false;
            if (factor != before) {
                filter = &decoder->filters[slot];
                if (!make_filter(&decoder->filters[slot], &workspace->filters[slot],
                                 of_rows ? plan->rows : plan->columns, plan->shrink, factor == 2,
                                 side, reversed))
                    return false;
            }
            *(of_rows ? &decoder->planes[index].rows : &decoder->planes[index].columns) = filter;
            before = factor;
        }
    }
    return true;
}

/* libjpeg gives a band of so many rows of the component at a time. */
static int band_rows(const jpeg_component_info *component)
{
    return component->v_samp_factor * BLOCK_SIZE(component);
}

static bool make_room(Decoder *decoder, Workspace *workspace)
{
    for (int index = 0; index < decoder->jpeg.num_components; index++) {
        const jpeg_component_info *component = &decoder->jpeg.comp_info[index];
        Plane *plane = &decoder->planes[index];
        int band = band_rows(component), bottom = (plane->rows->high + band - 1) / band * band;
        size_t width = (size_t)component->width_in_blocks * (size_t)BLOCK_SIZE(component);
        plane->top = plane->rows->low / band * band;
        plane->stride = (width + OVERREAD + 63) & ~(size_t)63;
        plane->pixels =
            reserve(&workspace->planes[index], plane->stride * (size_t)(bottom - plane->top));
        if (!plane->pixels || band > MOST_BAND_ROWS)
            return false;
    }
    return true;
}

/* Bands outside the crop are not made into pixels. Their data is still read, to see it whole. */
static bool read_bands(Decoder *decoder, bool may_stop_early)
{
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    JSAMPROW rows[3][MOST_BAND_ROWS];
    JSAMPARRAY bands[3] = {rows[0], rows[1], rows[2]};
    JDIMENSION height = (JDIMENSION)(jpeg->max_v_samp_factor * LEAST_BLOCK_SIZE(jpeg));
    for (int number = 0; jpeg->output_scanline < jpeg->output_height; number++) {
        bool is_past_the_crop = true;
        for (int index = 0; index < jpeg->num_components; index++) {
            jpeg_component_info *component = &jpeg->comp_info[index];
            const Plane *plane = &decoder->planes[index];
            int count = band_rows(component), top = number * count;
            component->component_needed = top >= plane->top && top < plane->rows->high;
            is_past_the_crop &= top >= plane->rows->high;
            for (int row = 0; row < count; row++) {
                int place = component->component_needed ? top - plane->top + row : row;
                rows[index][row] = plane->pixels + (size_t)place * plane->stride;
            }
        }
        if (is_past_the_crop && may_stop_early)
            return true;
        if (jpeg_read_raw_data(jpeg, bands, height) != height)
            return false;
    }
    return jpeg_finish_decompress(jpeg);
}

/* Any call of libjpeg may leave it through `way_out`. */
static bool decode(Decoder *decoder, const uint8_t *data, size_t size, const Plan *plan,
                   Resampler *resample, Workspace *workspace, uint8_t *out)
{
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    jpeg_create_decompress(jpeg);
    jpeg->progress = &decoder->progress;
    jpeg_mem_src(jpeg, data, (unsigned long)size);
    if (jpeg_read_header(jpeg, TRUE) != JPEG_HEADER_OK || !is_as_planned(jpeg, plan))
        return false;
    int count = jpeg->num_components;
    jpeg->raw_data_out = TRUE;
    jpeg->out_color_space = jpeg->jpeg_color_space;
    jpeg->scale_num = 1;
    jpeg->scale_denom = (unsigned)plan->shrink;
    jpeg_calc_output_dimensions(jpeg);
    return make_filters(decoder, plan, workspace) && make_room(decoder, workspace) &&
           jpeg_start_decompress(jpeg) && read_bands(decoder, plan->may_stop_early) &&
           resample(decoder->planes, count, plan->transpose, &workspace->strips, out);
}

bool decode_picture(const uint8_t *data, size_t size, const Plan *plan, Resampler *resample,
                    Workspace *workspace, uint8_t *out)
{
    Decoder decoder = {.progress.progress_monitor = give_up_after_many_scans};
    volatile bool is_done = false;
    decoder.jpeg.err = jpeg_std_error(&decoder.errors);
    decoder.errors.error_exit = give_up;
    decoder.errors.emit_message = give_up_at_a_warning;
    if (!setjmp(decoder.way_out))
        is_done = decode(&decoder, data, size, plan, resample, workspace, out);
    jpeg_destroy_decompress(&decoder.jpeg);
    return is_done;
}
