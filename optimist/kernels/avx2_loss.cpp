// The three products of `tiled_chunk` for a narrow head, with the exponentials and their sums taken in registers.
//
// Each thread has a range of the vocabulary. "Rows" are the chunk's tokens. A panel is 16 rows or 16 features wide, so
// that a tile of 6 x 16 results fills 12 of AVX2's 16 registers. avx2_loss.py describes the arrays.

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

namespace {

constexpr int64_t PANEL = 16, STRIP = 6, BLOCK = 32 * STRIP;  // a strip and a block are of the vocabulary

// HEIGHT x 16 sums. `add` takes the products of HEIGHT numbers, which are `stride` apart, with one line of a panel.
template <int HEIGHT>
struct Tile {
    __m256 low[HEIGHT], high[HEIGHT];

    void load(const float* from, int64_t stride) {
        for (int i = 0; i < HEIGHT; i++) {
            low[i] = _mm256_loadu_ps(from + i * stride);
            high[i] = _mm256_loadu_ps(from + i * stride + 8);
        }
    }

    void store(float* to, int64_t stride) const {
        for (int i = 0; i < HEIGHT; i++) {
            _mm256_storeu_ps(to + i * stride, low[i]);
            _mm256_storeu_ps(to + i * stride + 8, high[i]);
        }
    }

    // Past the cache, which the odds would only flush.
    void stream(float* to) const {
        for (int i = 0; i < HEIGHT; i++) {
            _mm256_stream_ps(to + i * PANEL, low[i]);
            _mm256_stream_ps(to + i * PANEL + 8, high[i]);
        }
    }

    void add(const float* numbers, int64_t stride, const float* line) {
        const __m256 first = _mm256_loadu_ps(line), second = _mm256_loadu_ps(line + 8);
        for (int i = 0; i < HEIGHT; i++) {
            const __m256 number = _mm256_set1_ps(numbers[i * stride]);
            low[i] = _mm256_fmadd_ps(number, first, low[i]);
            high[i] = _mm256_fmadd_ps(number, second, high[i]);
        }
    }
};

// Calls work(start, height) for tiles that cover `count`, with the height as a compile-time constant.
template <typename Work>
void for_tiles(int64_t count, Work work) {
    int64_t start = 0;
    for (; start + STRIP <= count; start += STRIP) work(start, std::integral_constant<int, STRIP>());
    for (; start + 2 <= count; start += 2) work(start, std::integral_constant<int, 2>());
    for (; start < count; start++) work(start, std::integral_constant<int, 1>());
}

// Exact to fp32's rounding. The bounds keep out slow subnormal numbers, and keep a NaN.
__m256 exp2(__m256 x) {
    x = _mm256_min_ps(_mm256_set1_ps(120), _mm256_max_ps(_mm256_set1_ps(-90), x));
    const __m256 rounder = _mm256_set1_ps(0x1.8p23f + 127);  // adding it leaves the float's exponent in the low bits
    const __m256 rounded = x + rounder, fraction = x - (rounded - rounder);
    __m256 series = _mm256_set1_ps(1.5370705e-4f);
    for (float term : {1.3399848e-3f, 9.6183733e-3f, 5.5503290e-2f, 2.4022648e-1f, 6.9314721e-1f, 1.0f})
        series = _mm256_fmadd_ps(series, fraction, _mm256_set1_ps(term));
    return series * _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(rounded), 23));
}

// Where the odds of a word of the vocabulary start, for the panel of rows from `row` on.
int64_t odds_at(int64_t word, int64_t row, int64_t rows) {
    return word / STRIP * STRIP * rows + row * STRIP + word % STRIP * PANEL;
}

}  // namespace

extern "C" void take_odds(int64_t threads, int64_t words, int64_t width, int64_t rows, const float* weight,
                          const float* inputs, const float* shift, float* odds, float* sums) {
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int64_t part = 0; part < threads; part++) {
        const int64_t blocks = (words + BLOCK - 1) / BLOCK;
        alignas(64) float fresh[BLOCK * PANEL];
        for (int64_t block = blocks * part / threads; block < blocks * (part + 1) / threads; block++) {
            const int64_t first = block * BLOCK, count = std::min(BLOCK, words - first);
            const float* weights = weight + first * width;
            for (int64_t row = 0; row < rows; row += PANEL) {
                const float* panel = inputs + row * width;
                float* own = sums + (part * rows + row) * (width + 1);
                Tile<1> totals = {};
                for_tiles(count, [&](int64_t word, auto height) {
                    Tile<height> tile;
                    tile.load(shift + row, 0);
#pragma GCC unroll 4
                    for (int64_t k = 0; k < width; k++) tile.add(weights + word * width + k, width, panel + k * PANEL);
                    for (int i = 0; i < height; i++) {
                        totals.low[0] += tile.low[i] = exp2(tile.low[i]);
                        totals.high[0] += tile.high[i] = exp2(tile.high[i]);
                    }
                    tile.store(fresh + word * PANEL, PANEL);
                    if (odds) tile.stream(odds + odds_at(first + word, row, rows));
                });
                const float one = 1;
                totals.add(&one, 0, own + width * PANEL);
                totals.store(own + width * PANEL, 0);

                for_tiles(width, [&](int64_t feature, auto height) {
                    Tile<height> tile;
                    tile.load(own + feature * PANEL, PANEL);
#pragma GCC unroll 4
                    for (int64_t k = 0; k < count; k++) tile.add(weights + k * width + feature, 1, fresh + k * PANEL);
                    tile.store(own + feature * PANEL, PANEL);
                });
            }
        }
        _mm_sfence();
    }
}

extern "C" void add_weight_grad(int64_t threads, int64_t words, int64_t width, int64_t rows, const float* odds,
                                const float* inputs, float* grad) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t first = 0; first < words; first += STRIP) {
        for_tiles(std::min(STRIP, words - first), [&](int64_t offset, auto height) {
            const float* strip = odds + odds_at(first + offset, 0, rows);
            const float* ahead = strip + STRIP * rows;
            for (int64_t feature = 0; feature < width; feature += PANEL) {
                Tile<height> tile;
                float* place = grad + (first + offset) * width + feature;
                tile.load(place, width);
                for (int i = 0; i < height; i++) __builtin_prefetch(place + (STRIP + i) * width);
                for (int64_t row = 0; row < rows; row += PANEL, ahead += PANEL) {
                    __builtin_prefetch(ahead);
                    const float* lines = inputs + feature * rows + row * PANEL;
#pragma GCC unroll 4
                    for (int k = 0; k < PANEL; k++) tile.add(strip + row * STRIP + k, PANEL, lines + k * PANEL);
                }
                tile.store(place, width);
            }
        });
    }
}
