// A frame's colours, size and values, as Pillow and NumPy make them on the CPU, bit for bit.
// kernels.py puts the types and constants before this. Each thread makes one pixel.
//
// A table of taps has a column for each pixel that is made: first the index of the first pixel
// that it is made from, and then the weight of that one and of each that follows.

static __device__ Sum clamped(Sum value) {
    return value < 0 ? 0 : value > BRIGHTEST ? BRIGHTEST : value;
}

static __device__ void read_pixel(const unsigned char *frame, int x, int y, int pixel[3]) {
    const int samples[3][4] = SAMPLES, to_rgb[3][4] = TO_RGB;
    int read[3];
#pragma unroll
    for (int c = 0; c < COLOURS; c++) {
        const int *at = samples[c];
        const unsigned char *row = frame + at[0] + (long long)(y / at[3]) * STRIDE;
        pixel[c] = read[c] = *(const Level *)(row + x / at[2] * at[1]);
    }
#pragma unroll
    for (int c = 0; c < (IS_YUV ? 3 : 0); c++) {
        const int *m = to_rgb[c];
        int sum = m[0] * read[0] + m[1] * read[1] + m[2] * read[2] + m[3];
        pixel[c] = clamped((sum + COLOUR_ONE / 2) / COLOUR_ONE);
    }
    if (PLANES < COLOURS)  // the luma of BT.601
        pixel[0] = (19595 * pixel[0] + 38470 * pixel[1] + 7471 * pixel[2] + 32768) >> 16;
}

// Gives the frame's rows from FIRST_ROW on their new width.
extern "C" __global__ void across(const unsigned char *frame, const int *taps, Level *planes) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= ROWS * WIDTH) return;
    int x = index % WIDTH, y = index / WIDTH + FIRST_ROW, first = taps[x];
    Sum sums[PLANES] = {};
    for (int tap = 0; tap < TAPS_ACROSS; tap++) {
        int pixel[3];
        Sum weight = taps[(tap + 1) * WIDTH + x];
        read_pixel(frame, first + tap, y, pixel);
#pragma unroll
        for (int c = 0; c < PLANES; c++) sums[c] += weight * pixel[c];
    }
#pragma unroll
    for (int c = 0; c < PLANES; c++)
        planes[c * ROWS * WIDTH + index] = clamped((sums[c] + WEIGHT_ONE / 2) / WEIGHT_ONE);
}

// Gives them their new height, between any bars, and looks up what each level becomes.
extern "C" __global__ void down(
    const Level *planes, const int *taps, const Value *values, Value *tensor
) {
    const int area = TENSOR_WIDTH * TENSOR_HEIGHT;
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= area) return;
    int x = index % TENSOR_WIDTH - LEFT, y = index / TENSOR_WIDTH - TOP;
    bool is_inside = x >= 0 && x < WIDTH && y >= 0 && y < HEIGHT;
    Sum sums[PLANES] = {};
    for (int tap = 0; is_inside && tap < TAPS_DOWN; tap++) {
        Sum weight = taps[(tap + 1) * HEIGHT + y];
        const Level *above = planes + (taps[y] - FIRST_ROW + tap) * WIDTH + x;
#pragma unroll
        for (int c = 0; c < PLANES; c++) sums[c] += weight * above[c * ROWS * WIDTH];
    }
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        Sum sum = sums[(IS_BGR ? CHANNELS - 1 - c : c) % PLANES];
        int level = is_inside ? clamped((sum + WEIGHT_ONE / 2) / WEIGHT_ONE) : FILL;
        tensor[IS_PLANAR ? c * area + index : index * CHANNELS + c] =
            values[c * (BRIGHTEST + 1) + level];
    }
}
